import ampparity.amp.GradScaler;
import ampparity.training.Adam;
import ampparity.training.Checkpoint;
import ampparity.training.CheckpointException;
import ampparity.training.ExactOptimizer;
import ampparity.training.Libtorch;
import ampparity.training.RmsProp;
import ampparity.training.Safetensors;
import ampparity.training.Sgd;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/**
 * The Java side of test_crossing_languages.py. After the folder of libtorch, each argument is
 * "FILE,OPTIMIZER,STEPS,DECAY". It writes FILE.out, or FILE.refused with the reason.
 */
public class Resumer {
  public static void main(String[] arguments) throws IOException {
    Libtorch.use(Path.of(arguments[0]));
    for (String argument : List.of(arguments).subList(1, arguments.length)) {
      String[] job = argument.split(",");
      try (PointerScope scope = new PointerScope()) {
        resume(job[0], job[1], Integer.parseInt(job[2]), Double.parseDouble(job[3]));
      } catch (CheckpointException refusal) {
        Files.writeString(Path.of(job[0] + ".refused"), refusal.getMessage());
      }
    }
  }

  static void resume(String file, String kind, int steps, double decay) throws IOException {
    Tensor like = Safetensors.read(Path.of(file)).get("model.a");
    Module model = new Module();
    Tensor a = torch.zeros_like(like);
    Tensor b = torch.zeros_like(like);
    model.register_parameter("a", a);
    model.register_parameter("b", b);
    Tensor outside = torch.zeros_like(like).set_requires_grad(true);
    ExactOptimizer<?> optimizer = optimizer(kind, new TensorVector(a, b, outside));
    GradScaler scaler = GradScaler.builder().enabled(false).build();
    Checkpoint.Progress start =
        new Checkpoint(model, List.of(optimizer), scaler).load(Path.of(file), Map.of());
    for (int step = 0; step < steps; step++) {
      optimizer.zeroGrad();
      a.mul(torch.randn_like(a)).add(b).mul(outside).square().sum().backward();
      optimizer.step();
      optimizer.setLearningRate(0, optimizer.getLearningRate(0) * decay);
    }
    Checkpoint.Progress end = new Checkpoint.Progress(start.step() + steps, 0, start.labels());
    new Checkpoint(model, List.of(optimizer), scaler).save(Path.of(file + ".out"), end);
  }

  /** Each has its default options, so that only a load can make it Python's. */
  static ExactOptimizer<?> optimizer(String kind, TensorVector parameters) {
    return switch (kind) {
      case "SGD" -> new Sgd(parameters, 1);
      case "RMSprop" -> new RmsProp(parameters, 1);
      case "AdamW" -> new Adam(parameters, 1, Adam.Options.adamW());
      case "fused" -> Adam.fused(parameters, 1, Adam.Options.adam());
      default -> new Adam(parameters, 1);
    };
  }
}
