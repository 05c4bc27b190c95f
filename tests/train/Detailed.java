import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.Adam;
import ampparity.training.ExportedModel;
import ampparity.training.Libtorch;
import ampparity.training.Recorder;
import java.nio.file.Path;
import java.util.List;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Trains the model in the current folder, and records its third step in detail. */
public class Detailed {
  public static void main(String[] args) throws Exception {
    Libtorch.use(Path.of(args[0]));
    GradScaler scaler = GradScaler.builder().enabled(false).build();
    try (ExportedModel model = ExportedModel.load(Path.of("model"));
        Adam optimizer = new Adam(model.parameters(), 0.001, Adam.Options.adamW());
        Recorder recorder = new Recorder(Path.of("java"), model, List.of(optimizer), scaler)) {
      recorder.detail(3);
      torch.manual_seed(1);
      for (int i = 0; i < 4; i++) {
        try (PointerScope step = new PointerScope()) {
          optimizer.zeroGrad();
          Tensor loss;
          try (Autocast region = model.precision().autocast(torch.DeviceType.CPU)) {
            loss = model.forward(torch.randn(8, 16));
          }
          loss.backward();
          optimizer.step();
          recorder.record(loss);
        }
      }
    }
  }
}
