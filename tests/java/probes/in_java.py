"""This child calls our jars by JPype."""

import zlib
from typing import Any

import jpype

from parity_tests.processes.channel import Channel
from parity_tests.processes.jvm import java_class

_DTYPES = {"float32": "Float", "float64": "Double", "bfloat16": "BFloat16", "float16": "Half"}


class Probes:
    def __init__(self) -> None:
        self._torch = jpype.JClass("org.bytedeco.pytorch.global.torch")
        self._bytedeco = jpype.JPackage("org").bytedeco
        self._pytorch, self._ours = self._bytedeco.pytorch, jpype.JPackage("ampparity")
        self._torch.set_num_threads(1)

    def guarded(self, settings: dict[str, float], iterations: list[dict[str, Any]]) -> list[Any]:
        """Each iteration has a gradient for each of two optimizers, and maybe a manual scale."""
        trace = []
        with self._bytedeco.javacpp.PointerScope():
            scaler = self._scaler(settings)
            model = self._pytorch.Module()
            weights = [self._torch.ones(1) for _ in "ab"]
            for name, weight in zip("ab", weights, strict=True):
                model.register_parameter(name, weight)
            vectors = [self._pytorch.TensorVector(weight) for weight in weights]
            stock = self._pytorch.SGD(vectors[0], self._pytorch.SGDOptions(1.0))
            optimizers = [stock, self._ours.training.Sgd(vectors[1], 1.0)]
            for iteration in iterations:
                for weight, optimizer, g in zip(
                    weights, optimizers, iteration["gradients"], strict=True
                ):
                    weight.mutable_grad().reset()
                    scaler.scale(weight.mul(self._pytorch.Scalar(float(g))).sum()).backward()
                    scaler.step(optimizer)
                gave_up = False
                try:
                    scaler.update(*iteration["manual"])
                except self._ours.amp.TooManySkipsException:
                    gave_up = True
                skips = scaler.skips()
                trace.append([
                    scaler.getScale(), scaler.state().growthTracker(), skips.total(),
                    skips.consecutive(), gave_up, [scaler.wasSkipped(o) for o in optimizers],
                    list(scaler.overflowedParameters(model)), [w.item_double() for w in weights],
                ])  # fmt: skip
        return trace

    def optimize(self, kind: str, groups: list[dict[str, Any]], run: dict[str, Any]) -> list[Any]:
        """Does what the function of this name in in_python.py does."""
        torch, trace = self._torch, []
        dtype = getattr(torch.ScalarType, _DTYPES[run["dtype"]])
        with self._bytedeco.javacpp.PointerScope():
            torch.manual_seed(0)
            torch.set_num_threads(run["threads"])
            weights = [torch.randn(n).to(dtype).set_requires_grad(True) for n in run["sizes"]]
            with self._optimizer(kind, groups, weights, run["fused"]) as optimizer:
                scaler = self._scaler({"init_scale": 3.0, "growth_interval": 2})
                for factors in run["factors"]:
                    scaler.scale(torch.ones(1))
                    optimizer.zeroGrad()
                    for weight, factor in zip(weights, factors, strict=True):
                        if factor is not None:
                            gradient = torch.randn(weight.numel()).mul(self._pytorch.Scalar(factor))
                            weight.mutable_grad().put(gradient.to(dtype))
                    norm, refused = None, []
                    if run["clip"]:
                        scaler.unscale(optimizer)
                        norm = self._ours.training.Gradients.clipNorm(
                            optimizer.parameters(), run["clip"]
                        )
                    for name, arguments in (("step", [optimizer]), ("update", [])):
                        try:
                            getattr(scaler, name)(*arguments)
                        except jpype.JClass("java.lang.IllegalStateException"):
                            refused.append(name)
                    tensors = [*weights, *(w.grad() for w in weights if w.grad().defined())]
                    trace.append(
                        [scaler.getScale(), norm, refused, list(map(self._values, tensors))]
                    )
        return trace

    def _scaler(self, settings: dict[str, float]) -> Any:
        builder = self._ours.amp.GradScaler.builder()
        for name, value in settings.items():
            first, *rest = name.split("_")
            getattr(builder, first + "".join(map(str.title, rest)))(value)
        return builder.build()

    def _optimizer(
        self, kind: str, groups: list[dict[str, Any]], weights: list[Any], fused: bool
    ) -> Any:
        java = getattr(self._ours.training, {"SGD": "Sgd", "RMSprop": "RmsProp"}.get(kind, "Adam"))
        defaults = getattr(java.Options, {"Adam": "adam", "AdamW": "adamW"}.get(kind, "defaults"))
        optimizer = None
        for index, group in enumerate(groups):
            options = defaults()
            for name, value in group.items():
                if name != "lr":
                    change = getattr(options, "with" + name.title().replace("_", ""))
                    options = change(*value) if name == "betas" else change(value)
            vector = self._pytorch.TensorVector()
            for weight in weights[index :: len(groups)]:
                vector.push_back(weight)
            if optimizer is None:
                optimizer = (java.fused if fused else java)(vector, group["lr"], options)
            else:
                optimizer.addGroup(vector, group["lr"], options)
        return optimizer

    def _values(self, tensor: Any) -> list[float] | int:
        values = jpype.JDouble[int(tensor.numel())]
        tensor.detach().to(self._torch.ScalarType.Double).data_ptr_double().get(values)
        return list(values) if len(values) < 1000 else zlib.crc32(memoryview(values).tobytes())


def main(channel: Channel, libtorch: str, *options: str) -> None:
    with java_class("ampparity.training.Libtorch", options) as natives:
        natives.use(jpype.JClass("java.io.File")(libtorch).toPath())
        channel.serve_calls(Probes())
