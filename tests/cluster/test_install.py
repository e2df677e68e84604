"""`make install` into a staging folder, and `make uninstall`. The testbed tests the result."""

import pytest

MAKE = (
    "umask 077; PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/downloads/wheels "
    "make -s -C /tmp/source BUILD=/tmp/source/build PREFIX=/site DESTDIR=/tmp/stage"
)


@pytest.mark.extended
def test_a_staged_install_is_open_to_all_and_uninstall_takes_it_away(cluster):
    def run(command):
        return cluster.run(command, user="root", timeout=300).stdout

    run("rm -rf /tmp/source /tmp/stage; cp -r /run/install/source /tmp/source")
    run(f"{MAKE} install")
    assert run("cat /tmp/stage/site/share/pymon/plugstack.conf").startswith(
        "optional /site/lib/slurm/gpu_monitor.so python=/site/lib/pymon/bin/python "
    )
    assert run("grep -rIl /tmp/stage /tmp/stage || true") == ""
    assert run("find /tmp/stage/* ! -type l ! -perm -004 ! -name .made-by-pymon") == ""
    assert "_PYMON_COMPLETE" in run("cat /tmp/stage/site/share/bash-completion/completions/pymon")
    try:
        run("ln -s /tmp/stage/site /site; chmod 755 /tmp/stage")
        assert cluster.run(["/site/bin/pymon", "--version"]).stdout.startswith("pymon ")
    finally:
        run("rm /site")
    # A link stands for a mount point: neither can be removed as a directory.
    run("cd /tmp/stage/site/lib && mv pymon disk && ln -s disk pymon")
    run(f"echo 'gpm = false' >>/tmp/stage/etc/pymon/config.toml; {MAKE} uninstall")
    assert run("find /tmp/stage ! -xtype d") == "/tmp/stage/etc/pymon/config.toml\n"
