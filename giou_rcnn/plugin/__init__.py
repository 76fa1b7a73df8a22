"""Everything that changes Detectron2: its installation, registries, model zoo and paths."""
