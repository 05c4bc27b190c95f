import ampparity.amp.Autocast;
import ampparity.training.Checkpoint;
import ampparity.training.ExportedModel;
import ampparity.training.Libtorch;
import ampparity.training.Safetensors;
import ampparity.training.Sgd;
import java.nio.file.Path;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** LIBTORCH MODEL BATCH OUT THREADS: trains an exported model for ten steps, and saves it. */
public class StoredModel {
  public static void main(String[] arguments) throws Exception {
    Libtorch.use(Path.of(arguments[0]));
    torch.set_num_threads(Integer.parseInt(arguments[4]));
    Tensor[] batch = Safetensors.read(Path.of(arguments[2])).values().toArray(Tensor[]::new);
    try (ExportedModel model = ExportedModel.load(Path.of(arguments[1]));
        Sgd sgd = new Sgd(model.parameters(), 0.1)) {
      torch.manual_seed(0);
      for (int step = 0; step < 10; step++) {
        sgd.zeroGrad();
        Tensor loss;
        try (Autocast region = model.precision().autocast(torch.DeviceType.CPU)) {
          loss = model.forward(batch);
        }
        loss.backward();
        sgd.step();
      }
      Checkpoint.saveWeights(Path.of(arguments[3]), model);
    }
  }
}
