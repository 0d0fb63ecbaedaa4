from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, struct
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import hptio
from hptio import SchemaError
from tests.support import saved


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_a_train_state_takes_its_functions_from_the_template():
    model, adam = linen.Dense(2), optax.adam(0.1)

    def fresh(value):
        return TrainState.create(apply_fn=model.apply, params={"w": jnp.full(2, value)}, tx=adam)

    def step(state):
        return state.apply_gradients(grads=state.params)

    data = saved(state := step(fresh(1.0)))
    assert_same_tree(step(hptio.load(data, fresh(2.0), strict=True)), step(state))
    assert list(hptio.load(data)) == ["step", "params", "opt_state"]
    with pytest.raises(SchemaError, match="'apply_fn': is not in the file"):
        hptio.load(data, TrainState)


def test_a_static_value_is_saved_and_a_function_with_a_default_refused():
    @struct.dataclass
    class Layer:
        width: int = struct.field(pytree_node=False)
        activation: Callable | None = struct.field(pytree_node=False, default=None)

    assert hptio.load(saved(Layer(3)), Layer(4)) == Layer(3)
    with pytest.raises(SchemaError, match="'activation'"):
        saved(Layer(3, abs))


def build(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(3, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def test_an_nnx_state_resumes_with_its_dropout_keys():
    model, x = build(0), jnp.ones((1, 3))
    model(x)
    data = saved(nnx.state(model))
    assert "layers.0.kernel" in hptio.open(data)
    models = [build(1), nnx.eval_shape(lambda: build(1))]
    resumed = [nnx.merge(graph, hptio.load(data, state)) for graph, state in map(nnx.split, models)]
    expected = model(x)
    for each in resumed:
        assert_same_tree(each(x), expected)
    template = nnx.state(models[0])
    assert jax.tree.structure(hptio.load(data, template)) == jax.tree.structure(template)
    with pytest.raises(SchemaError, match="a JAX array cannot be changed"):
        hptio.load_into(nnx.to_pure_dict(template), data)


def test_a_template_made_under_a_mesh_gives_arrays_on_that_mesh():
    mesh = jax.make_mesh((1,), ("data",), axis_types=(AxisType.Explicit,))
    spec, data = PartitionSpec("data"), saved(state := {"w": jnp.arange(8.0)})
    with jax.set_mesh(mesh):
        template = jax.eval_shape(lambda: {"w": jnp.zeros(8, out_sharding=spec)})
        loaded = hptio.load(data, template)
    assert_same_tree(loaded, state)
    assert loaded["w"].sharding == NamedSharding(mesh, spec)
    with pytest.raises(SchemaError, match=r"jax\.set_mesh"):
        hptio.load(data, template)
