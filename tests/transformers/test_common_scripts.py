"""Features of everyday fine-tuning scripts: compilation, adapters, evaluation, the best model."""

import pytest

from tests.support import actions
from tests.torch.support import assert_same
from tests.transformers.support import At, Crash, crash, guarded, in_steps, samples, trained


@pytest.mark.slow
def test_a_compiled_model_is_guarded_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")  # or older versions leave it set
    options = {"torch_compile": True, "torch_compile_backend": "eager"}
    data = samples(bad=in_steps(1))
    whole = trained(guarded(tmp_path / "whole", data, **options))
    assert actions(tmp_path / "whole" / "run") == [(1, "skip")]
    with pytest.raises(Crash):
        guarded(tmp_path, data, At("on_step_begin", 3, crash), **options).train()
    assert_same(trained(guarded(tmp_path, data, guard={"resume": True}, **options)), whole)
