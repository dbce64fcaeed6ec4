"""The feature cache, and users' own backbones."""

import functools
import os
import platform
import shutil

import flax.linen
import jax
import numpy as np
import own
import pytest
from conftest import finish, make_folder, picture, pretrained, start_python

import jfsl
from jfsl.data import images
from jfsl.features import network
from jfsl.features.extraction import features_of
from jfsl.models import bundles
from jfsl.storage.paths import cache_dir
from jfsl.storage.rows import RowStore

VIEW = jfsl.View(16, 18)


def test_each_image_is_decoded_once_and_embedded_once(photos, embedded, monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(
        images, "decode", lambda data, side: decoded.append(data) or decode(data, side)
    )
    first = jfsl.extract(photos, [own.small, own.other])
    assert (len(decoded), len(embedded)) == (24, 48)
    second = jfsl.extract(
        shutil.copytree(photos, photos.with_name("moved")), [own.other, own.small]
    )
    assert (len(decoded), len(embedded)) == (24, 48)
    np.testing.assert_array_equal(first["small"], second["small"])


@pytest.mark.parametrize(
    ("name", "side", "decodings"), [("a.png", 200, 1), ("a.jpg", 600, 1), ("a.jpg", 200, 2)]
)
def test_views_share_a_decoding_that_would_be_the_same(
    name, side, decodings, tmp_path, monkeypatch
):
    picture(0, 0, (side, side)).save(file := tmp_path / name)
    extractors = [
        jfsl.Extractor(f"at{n}", lambda x: x.reshape(len(x), -1), jfsl.View(n, None))
        for n in (12, 32)
    ]
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda *given: decoded.append(1) or decode(*given))
    together = jfsl.extract(file, extractors)
    assert len(decoded) == decodings
    monkeypatch.setenv("JFSL_CACHE", str(tmp_path / "empty"))
    for each in extractors:
        np.testing.assert_array_equal(jfsl.extract(file, each)[each.name], together[each.name])


def test_a_remembered_file_is_not_read_until_it_changes(photos, monkeypatch):
    monkeypatch.setattr("jfsl.storage.paths._SETTLED_NANOSECONDS", -(10**9))
    file, checked, check = photos / "a.bmp", [], images.check
    monkeypatch.setattr(images, "check", lambda data: checked.append(data) or check(data))
    picture(0, 0).save(file)
    times = file.stat()
    before = jfsl.extract(file, own.small)["small"]
    jfsl.extract(file, own.small)
    assert len(checked) == 1

    picture(1, 0).save(file)  # The same size, and below the same modification time.
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    after = jfsl.extract(file, own.small)["small"]
    assert not np.allclose(before, after)
    np.testing.assert_array_equal(after, jfsl.extract(picture(1, 0), own.small)["small"])


def test_other_weights_code_or_preprocessing_never_reuse_features():
    def scaled(factor):
        return jax.jit(lambda x: x.reshape(len(x), -1) * factor)

    ones = np.ones(768, np.float32)
    variants = [
        jfsl.Extractor("same", own.Backbone(0), VIEW),
        jfsl.Extractor("same", own.Backbone(1), VIEW),
        jfsl.Extractor("same", own.Backbone(0), jfsl.View(16, 24)),
        jfsl.Extractor("same", own.Backbone(0), VIEW, mean=(0, 0, 0)),
        jfsl.Extractor("same", lambda x: x.max((1, 2)), VIEW),
        jfsl.Extractor("same", lambda x: x.min((1, 2)), VIEW),
        jfsl.Extractor("same", scaled(ones), VIEW),
        jfsl.Extractor("same", scaled(ones + (np.arange(768) == 400)), VIEW),
    ]
    features = {jfsl.extract(picture(0, 0), variant)["same"].tobytes() for variant in variants}
    assert len(features) == len(variants)


def test_an_interrupted_extraction_keeps_its_work(tmp_path, embedded, monkeypatch):
    folder, call = make_folder(tmp_path, count=200, classes="ab"), network.Program.__call__

    def interrupted(self, pixels):
        if len(embedded) >= 200:
            raise KeyboardInterrupt
        return call(self, pixels)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(network.Program, "__call__", interrupted)
        jfsl.extract(folder, own.small)
    embedded.clear()
    assert len(jfsl.extract(folder, own.small)["small"]) == 400
    assert 0 < len(embedded) < 300


@pytest.mark.large
def test_two_processes_share_a_cache(photos, embedded):
    script = f"import jfsl; print(jfsl.extract({str(photos)!r}, 'own:small')['own:small'].sum())"
    outputs = [finish(process) for process in [start_python("-c", script) for _ in range(2)]]
    total = jfsl.extract(photos, "own:small")["own:small"].sum()
    assert [output.split()[-1] for output in outputs] == [str(total)] * 2
    assert not embedded


def test_a_half_written_shard_is_never_read(tmp_path):
    with RowStore(tmp_path) as store:
        store.add([b"key\0"], np.ones((1, 3)))
    assert RowStore(tmp_path).read([b"key\0"]).tolist() == [[1, 1, 1]]
    next(tmp_path.glob("*.keys.npy")).unlink()
    assert RowStore(tmp_path).lacks([b"key\0"]).all()


def test_an_own_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    module, pictures = own.Backbone(), [picture(label, 0) for label in range(3)]
    features = jfsl.extract(pictures, jfsl.Extractor("mine", module, VIEW, (0, 0, 0), (1, 1, 1)))
    assert not module.norm.use_running_average
    module.eval()
    expected = module(np.stack([VIEW(image) for image in pictures]) / 255)
    np.testing.assert_allclose(features["mine"], expected, atol=2e-3)


def test_linen_modules_and_factories_are_backbones():
    layer = flax.linen.Conv(5, (16, 16), strides=16)
    bound = functools.partial(layer.apply, layer.init(jax.random.key(0), np.zeros((1, 16, 16, 3))))
    features = jfsl.extract(picture(0, 0), [bound, "own:Backbone"])
    assert [block.shape for block in features.values()] == [(1, 5), (1, 56 * 56 * 8)]


def test_features_that_are_not_finite_are_refused():
    with pytest.raises(jfsl.InputError, match="broken gave NaN"):
        jfsl.extract(picture(0, 0), jfsl.Extractor("broken", lambda x: x / 0, VIEW))


def test_calls_in_a_row_load_a_built_in_network_once(monkeypatch):
    pretrained("resnet18")
    monkeypatch.setattr("jfsl.storage.paths._SETTLED_NANOSECONDS", 0)
    first = jfsl.extract(picture(0, 0))["resnet18"]
    monkeypatch.setattr(bundles.Bundle, "load", None)
    assert np.abs(jfsl.extract(picture(1, 0))["resnet18"] - first).max() > 0.1


def test_a_kept_network_gives_the_same_features_and_is_rebuilt_if_damaged(monkeypatch):
    pretrained("resnet18")
    monkeypatch.setattr("jfsl.storage.paths._SETTLED_NANOSECONDS", 0)
    pictures, name, loads = [picture(0, 0), picture(1, 0)], "resnet18@2@32px", []
    load = bundles.Bundle.load
    monkeypatch.setattr(bundles.Bundle, "load", lambda self: loads.append(self) or load(self))

    def extract(pictures):
        networks = network.load_networks(name)
        return np.asarray(features_of(networks, pictures, cache_arrays=False)[name])

    first = extract(pictures)
    np.testing.assert_array_equal(extract(pictures), first)
    assert len(loads) == 1
    for file in (cache_dir() / "networks").iterdir():
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 64
        file.write_bytes(content)
    np.testing.assert_array_equal(extract(pictures), first)
    assert len(loads) == 2
    np.testing.assert_allclose(extract(pictures[1:]), first[1:], atol=1e-5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc")
def test_threads_that_start_early_keep_their_scratch_space():
    """Training once spent half its time faulting in the same memory at every step."""
    script = """if True:
        import concurrent.futures, resource, jfsl
        jfsl.tune_process()
        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            b"x" * 100_000_000
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        pool = concurrent.futures.ThreadPoolExecutor(1)
        print([pool.submit(faults).result() for _ in range(3)][-1])
    """
    assert int(finish(start_python("-c", script))) < 40
