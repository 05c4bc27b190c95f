import ampparity.amp.Autocast;
import ampparity.training.ExportedModel;
import ampparity.training.Libtorch;
import ampparity.training.NamedTensors;
import ampparity.training.Precision;
import ampparity.training.Safetensors;
import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Scanner;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.AutoGradMode;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** This is the Java half of beside_java.py. It answers each line with "ok" or an error. */
public class Calls {
  private static ExportedModel model;

  public static void main(String[] args) {
    Libtorch.use(Path.of(args[0]));
    torch.set_num_threads(1);
    Path folder = Path.of(args[1]);
    for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); ) {
      String[] words = lines.nextLine().split(" ");
      try (PointerScope scope = new PointerScope()) {
        if (words[0].equals("load")) {
          load(folder);
        } else {
          model.train(words[0].equals("True"));
          call(folder, words[1].equals("True"), Precision.valueOf(words[2]));
        }
        System.out.println("ok");
      } catch (IOException | RuntimeException e) {
        System.out.println(e.toString().replace('\n', ' '));
      }
    }
  }

  private static void load(Path folder) throws IOException {
    if (model != null) {
      model.close();
    }
    model = ExportedModel.load(folder.resolve("model")).usePythonsSettings();
    torch.manual_seed(1);
  }

  private static void call(Path folder, boolean gradients, Precision precision) throws IOException {
    Map<String, Tensor> outputs;
    try (AutoGradMode mode = new AutoGradMode(gradients);
        Autocast region = precision.autocast(torch.DeviceType.CPU)) {
      outputs = model.outputs(Safetensors.read(folder.resolve("batch")));
    }
    Map<String, Tensor> results = new HashMap<>(outputs);
    Tensor loss = outputs.values().iterator().next();
    if (model.is_training() && loss.requires_grad()) {
      model.zero_grad(true);
      loss.sum().backward();
      try (NoGradGuard noGrad = new NoGradGuard()) {
        NamedTensors.parametersOf(model)
            .forEach(
                (name, parameter) -> {
                  if (parameter.grad().defined()) {
                    results.put(name + ".grad", new Tensor(parameter.grad()));
                    results.put(name, parameter.add_(parameter.grad().mul(new Scalar(-0.01))));
                  }
                });
      }
    }
    Tensor[] buffers = model.buffers().get();
    for (int i = 0; i < buffers.length; i++) {
      results.put("buffer " + i, buffers[i]);
    }
    results.replaceAll((name, tensor) -> tensor.detach().to_dense());
    Safetensors.write(folder.resolve("results"), results);
  }
}
