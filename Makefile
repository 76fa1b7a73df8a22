BIN := .conda/bin
# The stamps live in the environment, so that deleting it starts the set-up over.
CREATED := .conda/.created
INSTALLED := .conda/.installed

.PHONY: demo test lint setup

demo: setup
	$(BIN)/giou-rcnn demo

# The tests' models are tiny, so two processes of one thread beat one of two.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(INSTALLED)

$(INSTALLED): $(CREATED) pyproject.toml
	$(BIN)/python -m pip install --quiet --root-user-action ignore --no-deps --no-build-isolation --editable .
	touch $@

$(CREATED): environment.yml
	rm -rf .conda
	tools/create_env.sh "$(CURDIR)/.conda"
	touch $@
