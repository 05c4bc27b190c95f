package ampparity.workloads;

import ampparity.training.Checkpoint;
import ampparity.training.ExactOptimizer;
import com.google.gson.Gson;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** A run that {@code amp-parity train} steps and looks into. Internal: public only for JPype. */
public final class WatchedRun implements AutoCloseable {
  private final PointerScope model;
  private final Watched trainer;
  private Trainer.Result last;
  private boolean overflowedHere;

  /** Starts a run, with arguments as for {@link Train}. */
  public WatchedRun(String[] arguments) throws IOException {
    Settings settings = new Settings();
    settings.parser().parseArgs(arguments);
    if (settings.libtorch != null) {
      Natives.use(settings.libtorch);
    }
    model = new PointerScope();
    trainer = new Watched(settings);
  }

  /** As JSON: what runs, and from which step. */
  public String describe() {
    return new Gson()
        .toJson(
            Map.of(
                "step", trainer.stepsDone(),
                "build", torch.show_config().getString(),
                "warning", trainer.precision.warningOn(trainer.device).orElse("")));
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
  public String observe() throws NoSuchAlgorithmException {
    Map<String, String> digests = new LinkedHashMap<>();
    try (PointerScope scope = new PointerScope()) {
      for (Map.Entry<String, Tensor> named : tensors().entrySet()) {
        MessageDigest digest = MessageDigest.getInstance("SHA-256");
        Tensor bytes = named.getValue().detach().cpu().contiguous().view(-1).view(ScalarType.Byte);
        digest.update(bytes.<ByteBuffer>createBuffer());
        digests.put(named.getKey(), HexFormat.of().formatHex(digest.digest()));
      }
    }
    return new Gson()
        .toJson(
            Map.of(
                "losses", last.losses().stream().map(String::valueOf).toList(),
                "skipped", last.skipped(),
                "scale", String.valueOf(trainer.scaler.getScale()),
                "digests", digests,
                "overflowed_here", overflowedHere,
                "pointers", Pointer.totalCount()));
  }

  /** Writes the weights, or with {@code one}, that tensor alone. */
  public void export(String file, String one) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      Module holder = trainer.workload.model();
      if (one != null) {
        holder = new Module();
        holder.register_parameter("tensor", tensors().get(one).detach(), false);
      }
      Checkpoint.saveWeights(Path.of(file), holder);
    }
  }

  /** Writes a checkpoint. */
  public void checkpoint(String file) throws IOException {
    trainer.save(Path.of(file));
  }

  @Override
  public void close() {
    trainer.close();
    model.close();
  }

  private Map<String, Tensor> tensors() {
    Map<String, Tensor> tensors = new LinkedHashMap<>();
    Module module = trainer.workload.model();
    for (StringTensorDict named : List.of(module.named_parameters(), module.named_buffers())) {
      for (long i = 0; i < named.size(); i++) {
        String name = named.get(i).key().getString();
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
    void average(ExactOptimizer<?> optimizer) {
      overflowedHere |=
          ranks.size() > 1 && !scaler.overflowedParameters(workload.model()).isEmpty();
      super.average(optimizer);
    }
  }
}
