package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.Batch;
import ampparity.training.Dense;
import ampparity.training.ExactOptimizer;
import ampparity.training.RmsProp;
import ampparity.training.Sgd;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Four copies of one small regression, each with another optimizer. */
final class Optimizers extends Module {
  private static final double RATE = 0.01;

  private final Dense hidden = register_module("hidden", new Dense(1, 20));
  private final Dense head = register_module("head", new Dense(20, 1));

  static Workload build(Settings settings, Device device) {
    Map<String, Function<Module, ExactOptimizer<?>>> kinds = new LinkedHashMap<>();
    kinds.put("sgd", net -> new Sgd(net.parameters(), RATE));
    kinds.put(
        "momentum",
        net -> new Sgd(net.parameters(), RATE, Sgd.Options.defaults().withMomentum(0.8)));
    kinds.put(
        "rmsprop",
        net -> new RmsProp(net.parameters(), RATE, RmsProp.Options.defaults().withAlpha(0.9)));
    kinds.put(
        "adam",
        net -> Workload.adam(net, RATE, Adam.Options.adam().withBetas(0.9, 0.99), settings));
    Module model = new Module();
    List<Workload.Phase> phases = new ArrayList<>();
    kinds.forEach(
        (name, optimizer) -> {
          torch.manual_seed(settings.seed); // so that all four start alike
          Optimizers net = model.register_module(name, new Optimizers());
          net.to(device, false);
          phases.add(Workload.Phase.of(name, net, optimizer.apply(net), net::loss));
        });
    Tensor x =
        torch.linspace(new Scalar(-1), new Scalar(1), settings.isFull() ? 1000 : 200).unsqueeze(1);
    return new Workload(
        model, new Batch(x, x.mul(x).add(torch.randn_like(x), new Scalar(0.1))), 32, phases);
  }

  private Tensor loss(Batch batch) {
    return torch.mse_loss(head.forward(hidden.forward(batch.inputs()).relu()), batch.labels());
  }
}
