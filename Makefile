BIN := .conda/bin
# The stamps live in the environment, so that deleting it starts the set-up over.
CREATED := .conda/.created
INSTALLED := .conda/.installed
OPENCV := .conda/.opencv
PIP_INSTALL := $(BIN)/python -m pip install --quiet --root-user-action ignore --no-deps

.PHONY: demo test lint setup

demo: setup
	$(BIN)/giou-rcnn demo

# The tests' models are tiny, so two processes of one thread beat one of two.
test: setup $(OPENCV)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(INSTALLED)

$(INSTALLED): $(CREATED) pyproject.toml
	$(PIP_INSTALL) --no-build-isolation --editable .
	touch $@

# The tests' reference for YOLOv3. conda-forge's build would add ninety packages to every install.
$(OPENCV): $(CREATED)
	$(PIP_INSTALL) 'opencv-python-headless<5'
	touch $@

$(CREATED): environment.yml
	rm -rf .conda
	tools/create_env.sh "$(CURDIR)/.conda"
	touch $@
