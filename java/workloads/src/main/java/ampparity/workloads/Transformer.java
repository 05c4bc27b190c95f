package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.Batch;
import ampparity.training.Dense;
import ampparity.training.EncoderLayer;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Two encoder layers, the mean over the sequence, and a linear head. */
final class Transformer extends Module {
  private final List<EncoderLayer> layers = new ArrayList<>();
  private final Dense head;

  private Transformer(long width, double dropout) {
    Module sequence = register_module("layers", new Module());
    for (String name : List.of("0", "1")) {
      layers.add(sequence.register_module(name, new EncoderLayer(width, 4, 2 * width, dropout)));
    }
    head = register_module("head", new Dense(width, 10));
  }

  static Workload build(Settings settings, Device device) {
    long width = settings.isFull() ? 128 : 16;
    Transformer model = new Transformer(width, settings.dropout(0.1));
    model.to(device, false);
    Workload.Phase phase =
        Workload.Phase.of(
            "loss",
            model,
            Workload.adam(model, settings.isFull() ? 3e-4 : 3e-3, Adam.Options.adam(), settings),
            batch -> torch.cross_entropy_loss(model.logits(batch.inputs()), batch.labels()));
    Batch data = Workload.clusters(settings.isFull() ? 32 : 4, width);
    return new Workload(model, data, settings.isFull() ? 16 : 6, List.of(phase));
  }

  private Tensor logits(Tensor inputs) {
    Tensor hidden = inputs.transpose(0, 1);
    for (EncoderLayer layer : layers) {
      hidden = layer.forward(hidden);
    }
    return head.forward(hidden.mean(new long[] {0}, false, new ScalarTypeOptional()));
  }
}
