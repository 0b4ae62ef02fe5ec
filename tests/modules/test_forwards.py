"""The wrappers around a module's forward can be printed."""

from tests.harness import launch
from tests.models import Language, tokens


def test_forward_prints_its_wrappers_in_the_order_of_a_call():
    def scenario(run):
        model = Language()
        run.fit(model, tokens(12), strategy={"activation_checkpointing": ["net.layers.*.mlp"]})
        mlp = model.net.layers[0].mlp
        return repr(mlp.forward), repr(mlp.up_proj.forward)

    block, layer = launch("1x2", scenario)[0]
    assert "_checkpointed > " in block and "Region.around_block > MLP.forward" in block
    assert "CallSite > _split_or_own > " in layer and layer.endswith(" > Linear.forward>")
