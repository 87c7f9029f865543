import os
import subprocess
import sys
import zipfile

from tests.servers import ROOT


def test_the_wheel_holds_all_that_the_commands_need(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    program = (
        "import sys, triton_omni.cli.main as cli, triton_omni_client as sdk;"
        "assert cli.main(['build', 'voice', '--out', 'models']) == 0;"
        "print(cli.__file__, sdk.__file__, bool({'torch', 'fastapi', 'av', 'PIL'} & {*sys.modules}))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True
    )
    assert printed.count(str(tmp_path / "site")) == 2
    assert printed.endswith("False\n")
    assert (tmp_path / "models" / "omni" / "config.pbtxt").is_file()
