PYTHON ?= python3
BIN = .venv/bin

.PHONY: install demo test format docs

install: .venv/installed

# mmcv-lite pulls in plain OpenCV, which shares the cv2 directory with the contrib build.
# The last one installed takes effect. Most installed modules are never imported, hence --no-compile.
.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --force-reinstall --no-deps opencv-contrib-python-headless
	touch $@

demo: install
	$(BIN)/wsod-fss demo

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python tests/download_weights.py
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python docs/generate_api.py
