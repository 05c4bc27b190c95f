package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.Dense;
import java.util.List;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** A perceptron with two hidden layers. */
final class Mlp extends Module {
  private final Dense first;
  private final Dense second;
  private final Dense head;
  private final double dropout;

  private Mlp(long inputs, long width, double dropout) {
    first = register_module("first", new Dense(inputs, width));
    second = register_module("second", new Dense(width, width));
    head = register_module("head", new Dense(width, 10));
    this.dropout = dropout;
  }

  static Workload build(Settings settings, Device device) {
    long inputs = settings.isFull() ? 1024 : 32;
    Mlp model = new Mlp(inputs, settings.isFull() ? 4096 : 32, settings.dropout(0));
    model.to(device, false);
    Workload.Phase phase =
        Workload.Phase.of(
            "loss",
            model,
            Workload.adam(model, 1e-3, Adam.Options.adam(), settings),
            batch -> torch.cross_entropy_loss(model.logits(batch.inputs()), batch.labels()));
    return new Workload(
        model, Workload.clusters(inputs), settings.isFull() ? 64 : 16, List.of(phase));
  }

  private Tensor logits(Tensor inputs) {
    Tensor hidden = torch.dropout(first.forward(inputs).relu(), dropout, true);
    return head.forward(torch.dropout(second.forward(hidden).relu(), dropout, true));
  }
}
