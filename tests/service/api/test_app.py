import subprocess
import sys


def test_http_layer_imports_neither_torch_nor_openvino():
    code = "import sys, service.api.server; print({'torch', 'openvino'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
