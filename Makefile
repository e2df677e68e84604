# make test, make demo: see README.md.  make install, make deb, make rpm: see docs/admins/install.md.
# make install-home: see docs/guide/without-plugin.md.

PREFIX ?= /usr/local
SYSCONFDIR ?= /etc
ifneq ($(filter install-home,$(MAKECMDGOALS)),)
PYMON_ENV ?= $(HOME)/pymon-env
.SILENT:
endif
PYMON_ENV ?= $(if $(filter /usr/local,$(PREFIX)),/opt/pymon,$(PREFIX)/lib/pymon)
PYTHON ?= python3
BUILD ?= build

PLUGIN := $(PREFIX)/lib/slurm/gpu_monitor.so
KEEPER := $(PREFIX)/libexec/pymon/pymon-keeper
# The plugin looks for it beside the keeper.
ALLOW_STACKS := $(dir $(KEEPER))allow-stacks

.PHONY: all install install-home environment files uninstall deb rpm package-files clean FORCE
all: $(BUILD)/gpu_monitor.so $(BUILD)/pymon-keeper

# The plugin and the keeper. For a Slurm outside /usr, add CPPFLAGS=-I<its prefix>/include.

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Wshadow -Wformat=2 -Wconversion -Wno-unused-parameter
COMPILE = $(CC) -std=gnu11 -D_GNU_SOURCE -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 \
	-fstack-protector-strong -Wl,-z,relro $(WARNINGS) $(if $(WERROR),-Werror) \
	-DDEFAULT_PYTHON='"$(PYMON_ENV)/bin/python"' -DDEFAULT_KEEPER='"$(KEEPER)"' \
	$(CPPFLAGS) $(CFLAGS) $(LDFLAGS)
PLUGIN_SOURCES := $(wildcard spank/*.c)
HEADERS := $(wildcard spank/*.h) spank/keeper/keeper.h

# These two change only with their content, so that other flags or another Slurm cause a rebuild.
$(BUILD)/flags: FORCE
	@mkdir -p $(BUILD)
	@echo $(COMPILE) >$@.new
	@cmp -s $@.new $@ || cp $@.new $@

$(BUILD)/slurm-release: FORCE
	@mkdir -p $(BUILD)
	@echo '#include <slurm/spank.h>' | $(CC) $(CPPFLAGS) -E -dM - >$@.macros || { \
		echo "Slurm's headers are missing. Install libslurm-dev or slurm-devel," \
		"or pass CPPFLAGS=-I<Slurm's prefix>/include." >&2; exit 1; }
	@awk '$$2 == "SLURM_VERSION_NUMBER" { print $$3 }' $@.macros >$@.new
	@cmp -s $@.new $@ || cp $@.new $@

$(BUILD)/gpu_monitor.so: $(PLUGIN_SOURCES) $(HEADERS) spank/exports.map $(BUILD)/flags \
		$(BUILD)/slurm-release
	$(COMPILE) -shared -fPIC -Wl,-z,lazy,--version-script=spank/exports.map -o $@ \
		$(PLUGIN_SOURCES) -ldl

# The keeper needs nothing of Slurm, so `make bench` builds it without the headers.
$(BUILD)/pymon-keeper: spank/keeper/keeper.c spank/keeper/keeper.h $(BUILD)/flags
	$(COMPILE) -pthread -fPIE -pie -Wl,-z,now -o $@ $<

# Installing

ENV := $(DESTDIR)$(PYMON_ENV)
# Marks the environment as made here, so that uninstall never removes someone else's folder.
OURS := .made-by-pymon
COMMAND := $(DESTDIR)$(PREFIX)/bin/pymon
SHARE := $(DESTDIR)$(PREFIX)/share
CONFIG := $(DESTDIR)$(SYSCONFDIR)/pymon/config.toml
COMPLETION_bash := $(SHARE)/bash-completion/completions/pymon
COMPLETION_zsh := $(SHARE)/zsh/site-functions/_pymon
COMPLETION_fish := $(SHARE)/fish/vendor_completions.d/pymon.fish

PIP := '$(ENV)/bin/python' -m pip --quiet --disable-pip-version-check
INSTALL_LOCKED := $(PIP) install --no-compile --require-hashes --only-binary :all:
SLIM := '$(ENV)/bin/python' -I packaging/slim.py && \
	'$(ENV)/bin/python' -I -m compileall -qf -s '$(DESTDIR)' -p / '$(ENV)/lib'
install_pymon = $(PIP) install .
install_completion = install -d '$(dir $(COMPLETION_$1))' && umask 022 && \
	_PYMON_COMPLETE=$1_source '$(ENV)/bin/python' -I -m pymon >'$(COMPLETION_$1)'

install: files
	@echo "Add this line to Slurm's plugstack.conf, then restart slurmd:"
	@echo "  include $(PREFIX)/share/pymon/plugstack.conf"
	@echo "On a configless site, add that file's one line itself, on the controller."

# A researcher's own pymon, without the plugin. It needs no root and no compiler.
# Reinstalling the libraries brings back any file that an earlier release's slim.py removed.
install-home: install_pymon = $(INSTALL_LOCKED) --force-reinstall -r packaging/runtime.lock && \
	$(PIP) install --no-compile --no-deps .
install-home: export PIP_NO_CACHE_DIR = 1
install-home: environment
	$(SLIM)
	mkdir -p '$(HOME)/bin'
	ln -sfT '$(ENV)/bin/pymon' '$(HOME)/bin/pymon'
	echo "Installed pymon in $(ENV), with the command ~/bin/pymon."

# Every user must be able to run what is installed, whatever the admin's umask.
environment:
	@case '$(PYMON_ENV)' in /*) ;; *) \
		echo 'PYMON_ENV is $(PYMON_ENV). Give its whole path, starting with /.' >&2; exit 1; esac
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "pymon needs Python 3.11 or newer, and $(PYTHON) is not one. Install one, and name it" \
		"with PYTHON=. docs/admins/install.md says how." >&2; exit 1; }
	@test -e '$(ENV)/$(OURS)' || test -z "$$(ls -A '$(ENV)' 2>/dev/null)" || { \
		echo "$(ENV) holds something else. Choose an empty folder with PYMON_ENV=." >&2; exit 1; }
	install -d '$(ENV)'
	touch '$(ENV)/$(OURS)'
	umask 022 && { test -x '$(ENV)/bin/pip' || $(PYTHON) -m venv '$(ENV)'; }
	umask 022 && $(install_pymon)

files: all environment
	$(if $(DESTDIR),grep -lIrF '$(ENV)' '$(ENV)/bin' '$(ENV)/pyvenv.cfg' | \
		xargs -d '\n' sed -i 's|$(ENV)|$(PYMON_ENV)|g')
	$(call install_completion,bash)
	$(call install_completion,zsh)
	$(call install_completion,fish)
	umask 022 && '$(ENV)/bin/python' -I packaging/manual_pages.py $(BUILD)/gpu_monitor.so '$(SHARE)/man'
	install -d '$(dir $(COMMAND))' '$(SHARE)/pymon' '$(dir $(CONFIG))'
	ln -sf python '$(ENV)/bin/pymon-launch'
	sed 's|@PYMON_ENV@|$(PYMON_ENV)|' packaging/launcher.sh >'$(COMMAND)'
	chmod 755 '$(COMMAND)'
	install -D -m 755 $(BUILD)/pymon-keeper '$(DESTDIR)$(KEEPER)'
	install -D -m 644 pymon/allow-stacks/sitecustomize.py '$(DESTDIR)$(ALLOW_STACKS)/sitecustomize.py'
	install -D -m 755 $(BUILD)/gpu_monitor.so '$(DESTDIR)$(PLUGIN)'
	echo 'optional $(PLUGIN) python=$(PYMON_ENV)/bin/python interval=5s min_interval=200ms default=off' \
		>'$(SHARE)/pymon/plugstack.conf'
	chmod 644 '$(SHARE)/pymon/plugstack.conf'
	install -D -m 755 -t '$(SHARE)/pymon' packaging/mail-with-verdict
	install -D -m 644 -t '$(SHARE)/pymon/prometheus' packaging/prometheus/*
	sed -i 's|/usr/local/bin/pymon|$(PREFIX)/bin/pymon|' '$(SHARE)/pymon/prometheus/pymon-top.service'
	test -e '$(CONFIG)' || install -m 644 packaging/config.toml '$(CONFIG)'

# Recordings stay, and so does a config.toml that the admin has changed. If PYMON_ENV is a mount
# point or a link, it is only emptied.
uninstall:
	rm -f '$(DESTDIR)$(PLUGIN)' '$(DESTDIR)$(KEEPER)' '$(COMMAND)' '$(SHARE)/pymon/plugstack.conf' \
		'$(COMPLETION_bash)' '$(COMPLETION_zsh)' '$(COMPLETION_fish)' \
		'$(SHARE)'/man/man1/pymon.1.gz '$(SHARE)'/man/man1/pymon-*.1.gz '$(SHARE)/man/man7/gpu-monitor.7.gz'
	rm -rf '$(DESTDIR)$(ALLOW_STACKS)' '$(SHARE)/pymon/mail-with-verdict' '$(SHARE)/pymon/prometheus'
	if test -e '$(ENV)/$(OURS)'; then find '$(ENV)/' -mindepth 1 -delete && \
		{ rmdir '$(ENV)' 2>/dev/null || true; }; fi
	if cmp -s packaging/config.toml '$(CONFIG)'; then rm '$(CONFIG)'; fi
	rmdir '$(dir $(DESTDIR)$(KEEPER))' '$(SHARE)/pymon' '$(dir $(CONFIG))' 2>/dev/null || true
	@echo "Remove pymon's line from Slurm's plugstack.conf, then restart slurmd."

# Packages, which install under /usr

REVISION ?= 1
PACKER_deb := dpkg-deb
PACKER_rpm := rpmbuild
deb rpm:
	@command -v $(PACKER_$@) >/dev/null || { \
		echo "make $@ needs $(PACKER_$@). Install it, or use make install." >&2; exit 1; }
	@rm -rf $(BUILD)/$@/stage $(BUILD)/$@/tools
	@python=$$(packaging/find-python $(if $(filter file,$(origin PYTHON)),,'$(PYTHON)')) && umask 022 && \
		echo "Staging the package, for $$python" && \
		$(MAKE) --no-print-directory --silent package-files BUILD=$(BUILD)/$@ PREFIX=/usr \
		DESTDIR='$(abspath $(BUILD))/$@/stage' PYTHON="$$python"
	packaging/build-package $@ $(BUILD)/$@ $(REVISION)

# What builds pymon's wheel and the manual stays outside the package.
TOOLS := $(abspath $(BUILD))/tools
# A broken link is an error, unless --quiet hides its warning.
BUILD_MANUAL := -m mkdocs build --strict --site-dir

# `pip check` fails if pyproject.toml asks for more than the lock has.
package-files: install_pymon = $(INSTALL_LOCKED) -r packaging/runtime.lock && \
	$(INSTALL_LOCKED) -r packaging/tools.lock --target '$(TOOLS)' && \
	PYTHONPATH='$(TOOLS)' $(PIP) install --no-compile --no-deps --no-build-isolation . && \
	'$(ENV)/bin/python' -I -m pip --disable-pip-version-check check
package-files: files
	PYTHONPATH='$(TOOLS)' '$(ENV)/bin/python' $(BUILD_MANUAL) '$(SHARE)/doc/pymon'
	$(SLIM)

clean:
	rm -rf $(BUILD)

# Developing

VENV := .venv
BIN := $(VENV)/bin

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

.PHONY: docs lock lint testbed-image test test-harm test-all test-nfs test-yama test-cgroup2 test-gpu fuzz bench demo

lint: $(VENV)/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Built beside the linters, to save time. The cluster tests try again, and explain a failure.
testbed-image:
	-docker info >/dev/null 2>&1 && docker/testbed build

# Without Slurm's headers here, the testbed's build is the one that checks the C.
test:
	$(MAKE) --no-print-directory --jobs 2 lint testbed-image
	@if echo '#include <slurm/spank.h>' | $(CC) $(CPPFLAGS) -E - >/dev/null 2>&1; \
	then $(MAKE) --no-print-directory all WERROR=1; \
	else echo "Skipped building the plugin on this host: Slurm's headers are not installed."; \
		test "$$CI" != true; fi
	$(BIN)/pytest -m 'not (harm or extended)' -n 2 --dist loadfile --no-loadscope-reorder tests/unit
	$(BIN)/pytest -m 'not (harm or extended)' tests/cluster

test-harm: $(VENV)/ready
	$(BIN)/pytest -m harm
	SLURM=24.11 $(BIN)/pytest tests/cluster/test_adoption.py tests/cluster/test_attach.py \
		-k 'adoption or idle or own_steps or each_form'

test-all: test test-harm
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev,dev-all]'
	$(BIN)/pytest -m extended
	SLURM=24.11 PYTORCH=1 $(BIN)/pytest tests/cluster
	SLURM=26.05 $(BIN)/pytest tests/cluster
	$(MAKE) --no-print-directory test-nfs test-yama

test-nfs: $(VENV)/ready
	docker/guest/run $(BIN)/pytest tests/cluster/test_nfs_outage.py

test-yama: $(VENV)/ready
	docker/guest/run $(BIN)/pytest tests/cluster/test_yama.py

test-cgroup2: $(VENV)/ready
	docker/guest/run $(BIN)/pytest tests/cluster -m 'not (harm or extended)'

PARSERS := tests/unit/plugin/parsers.c $(addprefix spank/,environment.c interval.c notices.c \
	options.c settings.c stacks.c)
SANITIZED = -g -O1 -fno-sanitize-recover=all -D_GNU_SOURCE -Ispank $(CPPFLAGS) $(WARNINGS) -Werror \
	-DDEFAULT_PYTHON='"/python"' -DDEFAULT_KEEPER='"/keeper"' -o $@ $(PARSERS)
FUZZ_SECONDS ?= 300

$(BUILD)/parsers: $(PARSERS) $(HEADERS) $(BUILD)/flags $(BUILD)/slurm-release
	$(CC) -fsanitize=address,undefined $(SANITIZED)

$(BUILD)/fuzzer: $(PARSERS) $(HEADERS) $(BUILD)/flags $(BUILD)/slurm-release
	clang -fsanitize=address,undefined,fuzzer -DWITH_LIBFUZZER $(SANITIZED)

fuzz: $(BUILD)/fuzzer
	mkdir -p $(BUILD)/corpus
	$< -max_total_time=$(FUZZ_SECONDS) -max_len=40000 -artifact_prefix=$(BUILD)/ $(BUILD)/corpus

test-gpu: $(VENV)/ready
	$(BIN)/pytest -s tests/gpu
	$(BIN)/python -m tests.gpu.costs

docs: $(VENV)/ready
	$(BIN)/python $(BUILD_MANUAL) '$(abspath $(BUILD))/manual'

# Renews packaging/*.lock. Afterwards, run tests/cluster/test_packages.py: it tries what slim.py left.
lock:
	$(PYTHON) -m venv $(BUILD)/uv
	$(BUILD)/uv/bin/pip install --quiet --disable-pip-version-check uv
	$(BUILD)/uv/bin/python packaging/renew_locks.py $(BUILD)/uv/bin/uv

demo: $(VENV)/ready
	docker/demo

# The peers get an environment of their own: they pin their own nvidia-ml-py.
$(BUILD)/peers/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check nvitop gpustat
	touch $@

# BENCH names some of them. SCALE=10 makes the data ten times as large.
bench: $(VENV)/ready $(BUILD)/peers/ready $(BUILD)/pymon-keeper
	$(BIN)/python -m tests.benchmarks --build $(BUILD) --scale $(or $(SCALE),1) $(BENCH)
