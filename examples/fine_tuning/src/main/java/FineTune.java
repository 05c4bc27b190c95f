import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.Adam;
import ampparity.training.ExportedModel;
import ampparity.training.Gradients;
import ampparity.training.Libtorch;
import ampparity.training.NamedTensors;
import ampparity.training.Recorder;
import ampparity.training.Safetensors;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;

/** This is the loop of topics.py, line for line. Its argument is the torch/lib of Python's wheel. */
public class FineTune {
  private static final int STEPS = 12;

  public static void main(String[] args) throws IOException {
    Libtorch.use(Path.of(args[0])); // before anything else of torch's
    torch.set_num_threads(1);
    try (ExportedModel model = ExportedModel.load(Path.of("model.safetensors"));
        Adam optimizer = adamW(model)) {
      train(model, optimizer);
      model.savePretrained(Path.of("trained"));
      predict(model);
    }
  }

  private static Adam adamW(ExportedModel model) {
    TensorVector weights = new TensorVector();
    TensorVector biases = new TensorVector();
    NamedTensors.parametersOf(model)
        .forEach((name, tensor) -> (name.endsWith("bias") ? biases : weights).push_back(tensor));
    Adam.Options options = Adam.Options.adamW();
    Adam optimizer = new Adam(weights, 1e-4, options);
    optimizer.addGroup(biases, 1e-4, options.withWeightDecay(0));
    return optimizer;
  }

  private static void train(ExportedModel model, Adam optimizer) throws IOException {
    GradScaler scaler = GradScaler.builder().initScale(1 << 18).build();
    torch.manual_seed(1); // for dropout
    try (Recorder recorder =
        new Recorder(Path.of("java.jsonl"), model, List.of(optimizer), scaler)) {
      for (int step = 1; step <= STEPS; step++) {
        try (PointerScope scope = new PointerScope()) { // frees every tensor of the step
          Map<String, Tensor> batch = Safetensors.read(Path.of("batch-" + step + ".safetensors"));
          recorder.inputs(batch);
          optimizer.zeroGrad();
          Tensor loss;
          try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
            loss = model.forward(batch);
          }
          scaler.scale(loss).backward();
          scaler.unscale(optimizer);
          Gradients.clipNorm(model.parameters(), 1.0);
          scaler.step(optimizer);
          scaler.update();
          recorder.record(loss);
          System.out.printf("step %d  loss %.4f%n", step, loss.item_float());
        }
      }
    }
  }

  /** There are no labels, and with no autocast region it runs in float32. */
  private static void predict(ExportedModel model) throws IOException {
    model.eval();
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard()) {
      Map<String, Tensor> questions = Safetensors.read(Path.of("questions.safetensors"));
      Tensor chances = model.outputs(questions).get("logits").softmax(1);
      for (int i = 0; i < chances.size(0); i++) {
        Tensor row = chances.get(i);
        System.out.printf(
            "food %.6f  weather %.6f%n", row.get(0).item_float(), row.get(1).item_float());
      }
    }
  }
}
