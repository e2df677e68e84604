# Start this with `docker/testbed up`, which builds the image and sets the variables.
x-node: &node
  image: pymon-testbed:${TAG}
  init: true
  # Slurm 24.11's slurmd looks up the address that it listens on. Unanswered, that takes ten seconds.
  extra_hosts: ["any-address:0.0.0.0"]
  tmpfs:
    - /run:exec,mode=755
    - /var/lib/gpu-sim:mode=755
  volumes:
    - home:/home
    - slurm-settings:/etc/slurm
    - pymon-settings:/etc/pymon
    - pymon-venv:/opt/pymon
    - usr-local:/usr/local

x-compute: &compute
  <<: *node
  command: compute
  # Enough to mount and manage the container's own cgroups, short of `privileged`.
  cap_add: [SYS_ADMIN, SYS_NICE, SYS_PTRACE]
  security_opt: ["apparmor:unconfined"]
  # One rule each: on cgroup v1, Slurm cannot deny a device that a wildcard allows.
  device_cgroup_rules:
    - c 195:0 rwm
    - c 195:1 rwm
    - c 195:2 rwm
    - c 195:3 rwm

services:
  database:
    <<: *node
    command: database
    hostname: database
    container_name: ${TESTBED}-database
  controller:
    <<: *node
    command: controller
    hostname: controller
    container_name: ${TESTBED}-controller
  login:
    <<: *node
    command: login
    hostname: login
    container_name: ${TESTBED}-login
  c1:
    <<: *compute
    hostname: c1
    container_name: ${TESTBED}-c1
  c2:
    <<: *compute
    hostname: c2
    container_name: ${TESTBED}-c2

networks:
  default:
    internal: true

volumes:
  home:
  slurm-settings:
  pymon-settings:
  pymon-venv:
  usr-local:
