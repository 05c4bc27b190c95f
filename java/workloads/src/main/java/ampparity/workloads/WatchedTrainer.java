package ampparity.workloads;

import ampparity.training.Checkpoint;
import ampparity.training.Libtorch;
import ampparity.training.Recorder;
import ampparity.training.Safetensors;
import com.google.gson.Gson;
import java.io.IOException;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** {@code amp-parity train} steps this and looks into it. It is public only for JPype. */
public final class WatchedTrainer implements AutoCloseable {
  private static final Gson GSON = new Gson();

  private final PointerScope model;
  private final Watched trainer;
  private final StringWriter trace = new StringWriter();
  private final List<List<Tensor>> fed = new ArrayList<>();
  private Recorder recorder;

  /** Starts a run, with arguments as for {@link Train}. */
  public WatchedTrainer(String[] arguments) throws IOException {
    Settings settings = new Settings();
    settings.parser().parseArgs(arguments);
    if (settings.libtorch != null) {
      Libtorch.use(settings.libtorch);
    }
    model = new PointerScope();
    trainer = new Watched(settings);
  }

  /** Starts the trace, and returns as JSON what the run starts with. */
  public String describe() throws IOException {
    recorder =
        new Recorder(
            trace,
            trainer.workload.model(),
            trainer.workload.phases().stream().map(Workload.Phase::optimizer).toList(),
            trainer.scaler,
            trainer.stepsDone());
    return GSON.toJson(
        Map.of(
            "build", torch.show_config().getString(),
            "warning", trainer.precision.warningOn(trainer.device).orElse(""),
            "trace", newLines()));
  }

  /** Takes the files with the batches of the next step of a user's model. */
  public void feed(String[] files) throws IOException {
    fed.forEach(batch -> batch.forEach(Tensor::close));
    fed.clear();
    try (PointerScope scope = new PointerScope()) {
      for (String file : files) {
        Map<String, Tensor> tensors = Safetensors.read(Path.of(file));
        List<Tensor> batch = new ArrayList<>();
        for (int i = 0; i < tensors.size(); i++) {
          batch.add(tensors.get(Integer.toString(i)).retainReference());
        }
        recorder.inputs(batch.toArray(Tensor[]::new));
        fed.add(batch);
      }
    }
  }

  /** Takes over Python's parameter groups, given as JSON, for a user's model. */
  public void mirror(String groups) {
    UserModel.mirror(trainer.workload.phases().get(0).optimizer(), groups);
  }

  /** Has that step recorded in detail. */
  public void detail(long step) {
    recorder.detail(step);
  }

  /** Takes a step, and returns as JSON how things stand after it. */
  public String watch() throws IOException {
    long start = System.nanoTime();
    Trainer.Result result = trainer.step();
    double seconds = (System.nanoTime() - start) / 1e9;
    return GSON.toJson(
        Map.of("seconds", seconds, "trace", record(result), "pointers", Pointer.totalCount()));
  }

  /** Takes so many steps for {@code amp-parity bench}, and returns the seconds for each. */
  public double advance(int steps, boolean isRecorded) throws IOException {
    long start = System.nanoTime();
    for (int i = 0; i < steps; i++) {
      Trainer.Result result = trainer.step();
      if (isRecorded) {
        record(result);
      }
    }
    return (System.nanoTime() - start) / 1e9 / steps;
  }

  /** Writes the weights, or with {@code one}, that tensor alone. */
  public void export(String file, String one) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      if (one == null) {
        Checkpoint.saveWeights(Path.of(file), trainer.workload.model());
      } else {
        Safetensors.write(Path.of(file), Map.of("tensor", tensors().get(one)));
      }
    }
  }

  /** Writes a checkpoint. */
  public void save(String file) throws IOException {
    trainer.save(Path.of(file));
  }

  @Override
  public void close() {
    fed.forEach(batch -> batch.forEach(Tensor::close));
    trainer.close();
    model.close();
  }

  private String record(Trainer.Result result) throws IOException {
    recorder.record(result.losses().stream().mapToDouble(Double::doubleValue).toArray());
    return newLines();
  }

  private String newLines() {
    String lines = trace.toString();
    trace.getBuffer().setLength(0);
    return lines;
  }

  private Map<String, Tensor> tensors() {
    Map<String, Tensor> tensors = new LinkedHashMap<>();
    Module module = trainer.workload.model();
    for (StringTensorDict named : List.of(module.named_parameters(), module.named_buffers())) {
      for (long i = 0; i < named.size(); i++) {
        String name = named.get(i).key().getString(StandardCharsets.UTF_8);
        Tensor tensor = named.get(i).value();
        tensors.put(name, tensor);
        if (tensor.grad().defined()) {
          tensors.put(name + ".grad", tensor.grad());
        }
      }
    }
    return tensors;
  }

  private final class Watched extends Trainer {
    Watched(Settings settings) throws IOException {
      super(settings);
    }

    @Override
    List<List<Tensor>> nextBatches() {
      if (fed.isEmpty()) {
        return super.nextBatches();
      }
      return fed.stream().map(batch -> batch.stream().map(Tensor::clone).toList()).toList();
    }
  }
}
