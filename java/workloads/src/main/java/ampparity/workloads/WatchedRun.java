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

/** A run that {@code amp-parity train} steps and looks into. Internal: public only for JPype. */
public final class WatchedRun implements AutoCloseable {
  private final PointerScope model;
  private final Watched trainer;
  private final StringWriter trace = new StringWriter();
  private final List<List<Tensor>> fed = new ArrayList<>();
  private Recorder recorder;
  private Trainer.Result last;
  private boolean overflowedHere;

  /** Starts a run, with arguments as for {@link Train}. */
  public WatchedRun(String[] arguments) throws IOException {
    Settings settings = new Settings();
    settings.parser().parseArgs(arguments);
    if (settings.libtorch != null) {
      Libtorch.use(settings.libtorch);
    }
    model = new PointerScope();
    trainer = new Watched(settings);
  }

  /** As JSON: what runs, and from which step. */
  public String describe() throws IOException {
    recorder =
        new Recorder(
            trace,
            trainer.workload.model(),
            trainer.workload.phases().stream().map(Workload.Phase::optimizer).toList(),
            trainer.scaler,
            trainer.stepsDone());
    return new Gson()
        .toJson(
            Map.of(
                "step", trainer.stepsDone(),
                "build", torch.show_config().getString(),
                "warning", trainer.precision.warningOn(trainer.device).orElse(""),
                "trace", newLines()));
  }

  /** For a user's model: the files with the batches of the next step. */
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

  /** For a user's model: Python's parameter groups, as JSON. */
  public void mirror(String groups) {
    OwnModel.mirror(trainer.workload.phases().get(0).optimizer(), groups);
  }

  /** Takes so many steps, and returns the seconds that they took. */
  public double advance(int steps) {
    overflowedHere = false;
    long start = System.nanoTime();
    for (int i = 0; i < steps; i++) {
      last = trainer.step();
    }
    return (System.nanoTime() - start) / 1e9;
  }

  /** As JSON: how things stand after the last step. */
  public String observe() throws IOException {
    recorder.record(last.losses().stream().mapToDouble(Double::doubleValue).toArray());
    return new Gson()
        .toJson(
            Map.of(
                "trace", newLines(),
                "overflowed_here", overflowedHere,
                "pointers", Pointer.totalCount()));
  }

  /** The seconds for so many steps, each of them recorded. */
  public double record(int steps) throws IOException {
    long start = System.nanoTime();
    for (int i = 0; i < steps; i++) {
      recorder.record(trainer.step().losses().stream().mapToDouble(Double::doubleValue).toArray());
      newLines();
    }
    return (System.nanoTime() - start) / 1e9;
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
  public void checkpoint(String file) throws IOException {
    trainer.save(Path.of(file));
  }

  @Override
  public void close() {
    fed.forEach(batch -> batch.forEach(Tensor::close));
    trainer.close();
    model.close();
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

    @Override
    void average(Module module) {
      overflowedHere |= !scaler.overflowedParameters(module).isEmpty();
      super.average(module);
    }
  }
}
