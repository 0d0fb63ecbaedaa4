from unittest import mock

import pytest
import torch
import transformers

import hptio
from hptio.checkpoint import transfer
from hptio.gpu import decoder
from hptio.integrations.pretrained import loading

pytestmark = pytest.mark.posix("refused")


@pytest.fixture
def model(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=24, n_head=2, vocab_size=99, n_positions=8)
    model = transformers.GPT2Model(config).eval()
    model.save_pretrained(tmp_path)
    hptio.pack(tmp_path)
    return model


# An unknown keyword rules the library's hook out, so that it opens the weights by itself.
@pytest.mark.parametrize("options", [{}, {"use_cache": False}])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("decode", ["auto", "device"])
def test_from_pretrained(request, monkeypatch, tmp_path, model, device, options, decode):
    pytest.importorskip("accelerate")
    if device == "cpu":
        request.getfixturevalue("gpu").any_thread = True
        monkeypatch.setattr(transfer, "passes_self_check", lambda device: True)
    monkeypatch.setattr("hptio.schema.builders.from_bytes", None)
    monkeypatch.setattr(decoder, "DeviceDecoder", spy := mock.Mock(wraps=decoder.DeviceDecoder))
    monkeypatch.setattr("hptio.gpu.ring.StagingRing.upload", None)
    found = hptio.from_pretrained(
        transformers.AutoModel, tmp_path, device_map=device, decode=decode, **options
    )
    assert (found.device.type, spy.called) == (device, decode == "device")
    tokens = torch.arange(8)[None]
    assert torch.equal(found.cpu()(tokens)[0], model(tokens)[0])


def test_cuda_means_the_device_of_this_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    for given, index in ("cuda", 2), ({"": "cuda"}, 3), ("cuda:1", 1):
        found = loading._target_gpu(transformers.AutoModel, {"device_map": given}, "auto")
        assert found == torch.device("cuda", index)


def test_without_one_gpu_the_host_decodes(tmp_path, model):
    with pytest.warns(hptio.HptioWarning, match="needs one GPU"):
        found = hptio.from_pretrained(transformers.AutoModel, tmp_path, decode="device")
    assert torch.equal(found.wte.weight, model.wte.weight)
