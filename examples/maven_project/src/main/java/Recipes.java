import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.*;
import ampparity.training.Adam; // JavaCPP has one too
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Trains for 100 more steps each time that it is run. */
public class Recipes {
  private static final int ACCUMULATE = 2;

  public static void main(String[] arguments) throws IOException {
    torch.manual_seed(0);
    Device device = Devices.choose("auto");
    Module model = new Module();
    Dense body = model.register_module("body", new Dense(4, 16));
    Dense head = model.register_module("head", new Dense(16, 1));
    model.to(device, false);
    Tensor inputs = torch.randn(256, 4);
    Batch data = new Batch(inputs, inputs.narrow(1, 0, 1));

    GradScaler scaler = GradScaler.builder().build();
    try (Adam adam = new Adam(body.parameters(), 0.02, Adam.Options.adamW());
        Sgd sgd = new Sgd(head.parameters(), 0.05);
        ShuffledBatches source = new ShuffledBatches(data, 16, 0)) {
      List<ExactOptimizer<?>> optimizers = List.of(adam, sgd);

      // Resume: the weights, optimizers, scaler, random state and place in the data.
      Path file = Path.of("target", "run.safetensors");
      Checkpoint checkpoint = new Checkpoint(model, optimizers, scaler);
      long start = Files.exists(file) ? checkpoint.load(file, Map.of()).step() : 0;
      long end = start + 100;

      try (Prefetcher batches = new Prefetcher(source.from(start * ACCUMULATE, 1), device, 2)) {
        for (long step = start + 1; step <= end; step++) {
          try (PointerScope scope = new PointerScope()) {
            optimizers.forEach(ExactOptimizer::zeroGrad);

            // Accumulation: several backward passes, then one step and one update.
            double total = 0;
            for (int i = 0; i < ACCUMULATE; i++) {
              Batch batch = batches.next();
              Tensor loss;
              try (Autocast region = Precision.FP16.autocast(device.type())) {
                Tensor outputs = head.forward(body.forward(batch.inputs()).relu());
                loss = torch.mse_loss(outputs, batch.labels()).div(new Scalar(ACCUMULATE));
              }
              scaler.scale(loss).backward();
              total += loss.item_double();
            }

            // Clipping: unscale first, so that the threshold means what it says.
            scaler.unscale(adam);
            Gradients.clipNorm(body.parameters(), 1.0);

            // Two optimizers: each skips by itself, and one update follows both.
            boolean stepped = scaler.step(adam);
            scaler.step(sgd);
            scaler.update();

            // A scheduler that waits for real steps.
            if (stepped) {
              adam.setLearningRate(0, adam.getLearningRate(0) * 0.99);
            }
            System.out.println("step " + step + " loss " + total);
          }
        }
      }
      checkpoint.save(file, new Checkpoint.Progress(end, end * ACCUMULATE, Map.of()));
    }
  }
}
