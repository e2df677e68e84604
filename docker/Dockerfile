# One image for every node. `build-image` assembles the context; host/ holds this host's settings.
ARG BASE
FROM ${BASE} AS packages

COPY host/apt.conf /etc/apt/apt.conf.d/90host
# Installing MariaDB initialises a database: size it first. No service may start during the build.
RUN mkdir -p /etc/mysql/conf.d \
 && printf '[mysqld]\ninnodb_log_file_size=8M\n' > /etc/mysql/conf.d/small.cnf \
 && printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
 && printf 'path-exclude=/usr/share/%s/*\n' doc locale man > /etc/dpkg/dpkg.cfg.d/lean \
 && export DEBIAN_FRONTEND=noninteractive \
 && apt-get update -qq \
 && apt-get install -qq --no-install-recommends eatmydata \
 && eatmydata apt-get install -qq --no-install-recommends \
      e2fsprogs gcc libc6-dev libslurm-dev make mariadb-server munge procps python3-venv \
      slurm-client slurmctld slurmd slurmdbd \
 && apt-get clean && rm -rf /var/lib/apt/lists/*

# A stage of its own, so that edits to the rest of pyproject.toml download nothing.
FROM packages AS requirements
COPY pyproject.toml /
RUN python3 -c 'import tomllib; p = tomllib.load(open("/pyproject.toml", "rb")); \
print(*p["build-system"]["requires"], *p["project"]["dependencies"], sep="\n")' > /requirements.txt

# The host's pip settings may hold a password, so they stay out of the final image.
FROM packages AS downloads
COPY host/pip.conf host/ca-bundle.crt /etc/
COPY --from=requirements /requirements.txt /
RUN python3 -m venv /tmp/venv \
 && if [ -s /etc/ca-bundle.crt ]; then export PIP_CERT=/etc/ca-bundle.crt; fi \
 && export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
 && /tmp/venv/bin/pip download --quiet --dest /downloads/wheels --requirement /requirements.txt \
 && /tmp/venv/bin/pip install --quiet --no-deps --target /tmp/nvml nvidia-nvml-dev \
 && install -D -m 644 "$(find /tmp/nvml -name nvml.h)" /downloads/include/nvml.h \
 && rm -rf /tmp/venv /tmp/nvml

FROM packages
ARG EXTRA_PACKAGES
RUN [ -z "$EXTRA_PACKAGES" ] || { export DEBIAN_FRONTEND=noninteractive && apt-get update -qq \
 && eatmydata apt-get install -qq --no-install-recommends $EXTRA_PACKAGES \
 && apt-get clean && rm -rf /var/lib/apt/lists/*; }
COPY --from=downloads /downloads /opt/downloads
RUN groupadd --gid 2000 research \
 && useradd --uid 2001 --create-home --shell /bin/bash --groups research user1 \
 && useradd --uid 2002 --create-home --shell /bin/bash user2 \
 && useradd --uid 2003 --create-home --shell /bin/bash --groups research user3 \
 && install -d -o slurm -g slurm /var/spool/slurmctld \
 && install -d /var/spool/slurmd /etc/pymon /opt/pymon
COPY testbed /opt/testbed
ENV LANG=C.UTF-8
ENTRYPOINT ["/opt/testbed/node/boot"]
