import numpy as np
import pytest

from pydflash import ModelError
from pydflash.formats import resolve_draft
from tests.formats import dialects
from tests.formats.dialects import assert_same_tensors, contents
from tests.support import drafters


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("method", ["mlp", "sum_rnn"])
def test_mlp_and_sum_rnn_become_one_layout(method, tied, tmp_path):
    keys, tensors = contents(resolve_draft(drafters.arctic(method, tied=tied).save(tmp_path)))
    assert_same_tensors(tensors, drafters.arctic("mlp", tied=tied).tensors)
    assert keys["general.architecture"] == "arctic-speculator"
    assert [keys[f"pydflash.arctic.{key}"] for key in ("method", "n_predict", "scale_input")] == [
        "mlp",
        3,
        True,
    ]


def test_an_lstms_four_gates_become_one_matrix(tmp_path):
    model = drafters.arctic("sum_lstm")
    keys, tensors = contents(resolve_draft(model.save(tmp_path)))
    assert keys["pydflash.arctic.method"] == "lstm"
    for step in range(2):
        gates = [
            model.tensors[f"{gate}_proj.{step}.weight"] for gate in ("forget", "input", "output", "cell")
        ]
        np.testing.assert_array_equal(tensors[f"proj.{step}.weight"], np.concatenate(gates))
    np.testing.assert_array_equal(tensors["ln.0.bias"], model.tensors["state_ln.0.bias"])


def test_a_trainers_pickle_with_a_prefix_and_tied_copies(tmp_path):
    model = drafters.arctic("mlp")
    expected = dict(model.tensors)
    model.tensors |= {"emb.1.weight": expected["emb.0.weight"], "proj.2.weight": expected["proj.1.weight"]}
    model.tensors = {f"speculator.{name}": tensor for name, tensor in model.tensors.items()}
    assert_same_tensors(contents(resolve_draft(dialects.pickled(model, tmp_path)))[1], expected)


def test_an_inner_width_of_zero_is_the_targets(tmp_path):
    _, tensors = contents(resolve_draft(drafters.arctic("mlp", width=0).save(tmp_path)))
    assert tensors["proj.1.weight"].shape == (128, 128)


@pytest.mark.parametrize(
    ("method", "tied", "change", "message"),
    [
        ("sum_lstm", True, {"inner_dim": "64.64"}, "inner_dim = '64.64' asks for stacked layers"),
        ("sum_lstm", True, {"emb_dim": "32"}, "emb_dim = 32 is not supported"),
        ("sum_lstm", True, {"tie_lstm_embs": False}, "tie_lstm_embs"),
        ("sum_lstm", True, {"method": "sum_gru"}, "method must be sum_rnn or sum_lstm"),
        ("sum_lstm", True, {"input_hidden_dim": 64}, r"forget_proj.0.weight has shape \[64, 128\]"),
        ("mlp", True, {"tie_weights": False}, "head.1.weight is missing"),
        ("mlp", False, {"tie_weights": True}, "tie_weights is set, but head.1.weight differs"),
        ("mlp", False, {"n_predict": 2}, "emb.2.weight .* is unknown"),
        ("mlp", True, {"n_predict": 10**6}, "n_predict must be an integer from 1 to 64"),
    ],
)
def test_a_config_that_contradicts_its_tensors_is_refused_by_name(method, tied, change, message, tmp_path):
    model = drafters.arctic(method, tied=tied)
    model.config |= change
    with pytest.raises(ModelError, match=message):
        resolve_draft(model.save(tmp_path))
