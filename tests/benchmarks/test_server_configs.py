from importlib.util import find_spec

from benchmarks.server_configs import NULL_ENGINE_BASELINES, READINESS_PATHS, build_server_configs


def test_every_baseline_has_server_module_and_readiness_path():
    configs = [*build_server_configs(4), *NULL_ENGINE_BASELINES]
    frameworks = {config.framework for config in configs} - {"yolod"}
    assert frameworks == set(READINESS_PATHS)
    for framework in frameworks:
        assert find_spec(f"benchmarks.baselines.{framework}_server"), framework
