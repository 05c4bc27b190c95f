package ampparity.workloads;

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
      requireWritable(settings.checkpoint);
      if (settings.libtorch != null) {
        Libtorch.use(settings.libtorch);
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

  private static void requireWritable(Path file) throws IOException {
    if (file != null) {
      Path folder = file.toAbsolutePath().getParent();
      if (Files.isDirectory(file) || !(folder.toFile().mkdirs() || Files.isDirectory(folder))) {
        throw new IOException("Cannot write " + file + ". Choose another path.");
      }
      try {
        Files.delete(Files.createTempFile(folder, "probe", null));
      } catch (IOException e) {
        throw new IOException("Cannot write in " + folder + ". Choose another path.", e);
      }
    }
  }

  /** Resident bytes: the peak where Linux keeps it, and else the present. */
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
