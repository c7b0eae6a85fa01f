from pathlib import Path

from exeat.cost.hierarchies import own_folders


def test_a_hybrid_machine_has_a_folder_for_each_controller():
    mounts = (
        "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
        "37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n"
        "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    )
    assert own_folders("3:cpu,cpuacct:/jobs\n0::/user.slice/a:b\n", mounts) == {
        "cpu": Path("/sys/fs/cgroup/cpu,cpuacct/jobs"),
        "cpuacct": Path("/sys/fs/cgroup/cpu,cpuacct/jobs"),
        "": Path("/sys/fs/cgroup/unified/user.slice/a:b"),
    }


def test_a_container_sees_only_its_own_part_of_a_hierarchy():
    mounts = "40 36 0:36 /docker/abc /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    assert own_folders("4:memory:/docker/abc\n", mounts) == {
        "memory": Path("/sys/fs/cgroup/memory")
    }
    assert own_folders("4:memory:/docker/other\n", mounts) == {}
