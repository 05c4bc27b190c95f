package ampparity.workloads;

import ampparity.training.Checkpoint;
import ampparity.training.Libtorch;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import picocli.CommandLine;
import picocli.CommandLine.ParameterException;

/** Trains a workload with no Python. The exit status is 0, or 2 if it could not run or finish. */
public final class Train {
  private Train() {}

  /** See {@code --help}. */
  public static void main(String[] arguments) {
    // By default JavaCPP caps the whole process at four heaps, and tensors are not on the heap.
    System.getProperties().putIfAbsent("org.bytedeco.javacpp.maxPhysicalBytes", "0");
    Settings settings = new Settings();
    CommandLine parser = settings.parser();
    try {
      parser.parseArgs(arguments);
      if (settings.help) {
        parser.usage(System.out);
        return;
      }
      if (settings.libtorch != null) {
        Libtorch.use(settings.libtorch);
      }
      if (settings.checkpoint != null) {
        requireWritable(settings.checkpoint, settings.weights);
      }
      try (PointerScope model = new PointerScope();
          Trainer trainer = new Trainer(settings)) {
        run(trainer, settings);
      }
    } catch (ParameterException
        | IllegalArgumentException
        | IllegalStateException
        | IOException e) {
      System.err.println(e.getMessage());
      System.exit(2);
    }
  }

  private static void run(Trainer trainer, Settings settings) throws IOException {
    trainer.precision.warningOn(trainer.device).ifPresent(System.err::println);
    System.out.printf(
        "%s, %s, %s on %s%n",
        settings.workload(),
        Settings.lower(settings.size),
        Settings.lower(trainer.precision),
        trainer.device.str().getString());
    long first = trainer.stepsDone();
    long nanoseconds = 0;
    while (trainer.stepsDone() < settings.lastStep()) {
      long start = System.nanoTime();
      Trainer.Result result = trainer.step();
      nanoseconds += System.nanoTime() - start;
      long step = trainer.stepsDone();
      boolean isDue = settings.checkpointEvery != null && step % settings.checkpointEvery == 0;
      if (settings.checkpoint != null && (isDue || step == settings.lastStep())) {
        trainer.save(settings.checkpoint);
      }
      System.out.printf(
          Locale.ROOT,
          "step %d  loss %s  scale %s  skips %d%s%n",
          step,
          result.losses().stream()
              .map(loss -> String.format(Locale.ROOT, "%.6f", loss))
              .collect(Collectors.joining(" ")),
          trainer.scaler.getScale(),
          trainer.scaler.skips().total(),
          result.skipped().contains(true) ? "  skipped" : "");
    }
    System.out.printf(
        Locale.ROOT,
        "%.2f ms per step, peak memory %d MiB%n",
        nanoseconds / 1e6 / (trainer.stepsDone() - first),
        peakMemory() >> 20);
  }

  /** A run may replace the checkpoint that it resumes, since it goes on from all that is in it. */
  private static void requireWritable(Path checkpoint, Path weights) throws IOException {
    if (weights != null
        && Files.exists(weights)
        && Files.exists(checkpoint)
        && Files.isSameFile(weights, checkpoint)) {
      throw new IOException(
          checkpoint + " is the input of --weights, and would be lost. Choose another path.");
    }
    Checkpoint.requireWritable(checkpoint);
  }

  /** Returns the resident bytes: the peak where Linux keeps it, and else the present number. */
  private static long peakMemory() {
    try {
      Matcher peak =
          Pattern.compile("VmHWM:\\s*(\\d+)")
              .matcher(Files.readString(Path.of("/proc/self/status")));
      return peak.find() ? Long.parseLong(peak.group(1)) << 10 : Pointer.physicalBytes();
    } catch (IOException notLinux) {
      return Pointer.physicalBytes();
    }
  }
}
