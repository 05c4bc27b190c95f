import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.Adam;
import ampparity.training.Checkpoint;
import ampparity.training.ExportedModel;
import ampparity.training.Gradients;
import ampparity.training.Libtorch;
import ampparity.training.Recorder;
import ampparity.training.Safetensors;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;

/** The loop of topics.py, line for line. Its argument is the torch/lib of Python's wheel. */
public class FineTune {
  private static final int STEPS = 15;

  public static void main(String[] args) throws IOException {
    Libtorch.use(Path.of(args[0])); // before anything else of torch's
    torch.set_num_threads(1);
    Map<String, Tensor> data = Safetensors.read(Path.of("batches.safetensors"));
    GradScaler scaler = GradScaler.builder().initScale(1 << 18).build();
    torch.manual_seed(1); // for dropout
    try (ExportedModel model = ExportedModel.load(Path.of("model.safetensors"));
        Adam optimizer = new Adam(model.parameters(), 1e-4, Adam.Options.adamW());
        Recorder recorder =
            new Recorder(Path.of("java.jsonl"), model, List.of(optimizer), scaler)) {
      for (int step = 0; step < STEPS; step++) {
        try (PointerScope scope = new PointerScope()) { // frees every tensor of the step
          int i = step % (data.size() / 3);
          Tensor[] batch = {data.get(i + ".0"), data.get(i + ".1"), data.get(i + ".2")};
          recorder.inputs(batch);
          optimizer.zeroGrad();
          Tensor loss;
          try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
            loss = model.forward(batch);
          }
          scaler.scale(loss).backward();
          scaler.unscale(optimizer);
          Gradients.clipNorm(optimizer.parameters(), 1.0);
          scaler.step(optimizer);
          scaler.update();
          recorder.record(loss);
          System.out.printf("step %d  loss %.4f%n", step + 1, loss.item_float());
        }
      }
      Checkpoint.saveWeights(Path.of("trained.safetensors"), model);
    }
  }
}
