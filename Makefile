BIN := .venv/bin
# The stamp lives in the environment, so that deleting it starts the set-up over.
INSTALLED := .venv/.installed

.PHONY: demo test lint setup lock

demo: setup
	$(BIN)/giou-rcnn demo

# The tests' models are tiny, so two processes of one thread beat one of two.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

setup: $(INSTALLED)

$(INSTALLED): .python-version requirements.lock pyproject.toml giou_rcnn/plugin/detectron2_mends.py
	tools/create_env.sh .venv --compile-bytecode --group dev --editable .
	$(BIN)/giou-rcnn install-detectron2
	touch $@

# Move every library to its latest release.
lock:
	$(BIN)/uv pip compile --quiet --upgrade --python $(BIN)/python --python-platform linux --no-annotate \
		--custom-compile-command 'make lock' --all-extras --group dev pyproject.toml -o requirements.lock
