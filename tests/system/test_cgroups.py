import pytest

from surefoot.system.cgroups import cgroup_folders


@pytest.mark.parametrize("listed", ["cpu,cpuacct", "cpuacct,cpu", "cpu"])
@pytest.mark.parametrize("mounted", ["cpu,cpuacct", "cpuacct,cpu", "cpu"])
def test_a_controller_is_found_under_any_name_of_its_mount(tmp_path, listed, mounted):
    top = tmp_path / "sys/fs/cgroup"
    for folder in (top / mounted, top / "cpuset", tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpuset:/other\n4:{listed}:/pod\n")
    assert list(cgroup_folders("cpu", tmp_path)) == [top / mounted / "pod", top / mounted]
