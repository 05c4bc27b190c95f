package ampparity.workloads;

import ampparity.training.Precision;
import java.math.BigDecimal;
import java.math.MathContext;
import java.math.RoundingMode;
import java.nio.file.Path;
import java.util.Locale;
import java.util.Map;
import picocli.CommandLine;
import picocli.CommandLine.Command;
import picocli.CommandLine.Option;
import picocli.CommandLine.Parameters;

/** These are the flags of Java alone. {@code amp-parity train} gives every value itself. */
@Command(
    name = "ampparity.workloads.Train",
    description = "Trains a workload, with no Python.",
    sortOptions = false,
    showDefaultValues = true)
final class Settings {
  enum Size {
    SMALL,
    FULL
  }

  @Parameters(paramLabel = "WORKLOAD", description = "mlp, transformer, gan or optimizers.")
  private String workload;

  /** This is the folder in which {@code amp-parity train} has a user's model and its optimizer. */
  @Option(names = "--exported", hidden = true)
  Path exported;

  @Option(
      names = "--precision",
      description = "fp32, bf16 or fp16. By default fp16, and fp32 on MPS.")
  Precision precision;

  @Option(
      names = "--device",
      description = "auto (CUDA if there is one), cpu, cuda, cuda:N or mps.")
  String device = "auto";

  @Option(
      names = "--steps",
      description = "The step to end at. By default the workload's full run.")
  Long steps;

  @Option(names = "--size", description = "small or full.")
  Size size = Size.SMALL;

  @Option(names = "--seed", description = "Decides the weights, the data and its order.")
  long seed;

  @Option(names = "--accumulate", description = "Batches in each step.")
  int accumulate = 1;

  @Option(names = "--clip", description = "Clip the gradients to this norm.")
  Double clip;

  @Option(names = "--dropout", description = "By default 0 in mlp and 0.1 in transformer.")
  Double dropout;

  @Option(names = "--fused", description = "Use fused Adam.")
  boolean fused;

  @Option(names = "--init-scale", description = "The scaler's first scale.")
  double initScale = 65536;

  @Option(names = "--growth-factor", description = "Above 1.")
  double growthFactor = 2;

  @Option(names = "--backoff-factor", description = "Below 1.")
  double backoffFactor = 0.5;

  @Option(names = "--growth-interval", description = "Short, so that short runs meet overflows.")
  int growthInterval = 7;

  @Option(names = "--min-scale", description = "Backoff stops here.")
  Double minScale;

  @Option(names = "--max-skips", description = "Stop after so many skipped steps in a row.")
  Long maxSkips;

  @Option(
      names = "--checkpoint",
      paramLabel = "FILE",
      description = "Save the run here at its end.")
  Path checkpoint;

  @Option(names = "--checkpoint-every", paramLabel = "N", description = "And after every N steps.")
  Long checkpointEvery;

  @Option(names = "--resume", paramLabel = "FILE", description = "Go on from this checkpoint.")
  Path resume;

  @Option(names = "--weights", paramLabel = "FILE", description = "Start from these weights.")
  Path weights;

  @Option(names = "--threads", description = "libtorch's threads. By default one for each core.")
  Integer threads;

  @Option(
      names = "--libtorch",
      paramLabel = "DIR",
      description = "Run on this libtorch, such as the torch/lib of Python's wheel.")
  Path libtorch;

  @Option(
      names = "--timeout",
      paramLabel = "SECONDS",
      description = "How long to wait for other ranks.")
  long timeout = 60;

  @Option(
      names = {"-h", "--help"},
      usageHelp = true,
      description = "Show this, and stop.")
  boolean help;

  CommandLine parser() {
    return new CommandLine(this).setCaseInsensitiveEnumValuesAllowed(true).setUsageHelpWidth(100);
  }

  void check() {
    for (Number count : new Number[] {steps, accumulate, checkpointEvery, threads, timeout, clip}) {
      if (count != null && !(count.doubleValue() > 0)) {
        throw new IllegalArgumentException(
            "--steps, --accumulate, --checkpoint-every, --threads, --timeout and --clip must be above 0.");
      }
    }
    if (seed < 0 || seed > Integer.MAX_VALUE || !(dropout(0) >= 0 && dropout(0) < 1)) {
      throw new IllegalArgumentException(
          "--seed must be from 0 to 2^31 - 1, and --dropout from 0 to below 1.");
    }
    if (checkpointEvery != null && checkpoint == null) {
      throw new IllegalArgumentException("--checkpoint-every needs --checkpoint FILE.");
    }
  }

  String workload() {
    return exported == null ? workload.toLowerCase(Locale.ROOT) : workload;
  }

  boolean isFull() {
    return size == Size.FULL;
  }

  double dropout(double byDefault) {
    return dropout == null ? byDefault : dropout;
  }

  long lastStep() {
    if (steps != null) {
      return steps;
    }
    return switch (workload()) {
      case "gan" -> isFull() ? 9 * 5 : 200;
      case "optimizers" -> isFull() ? 12 * 32 : 200;
      default -> 200;
    };
  }

  /** Returns what a checkpoint must share with the run that resumes it. */
  Map<String, String> labels(Precision chosen) {
    return Map.of(
        "workload", workload(),
        "size", lower(size),
        "seed", Long.toString(seed),
        "precision", lower(chosen),
        "accumulate", Integer.toString(accumulate),
        "clip", labelOf(clip),
        "dropout", labelOf(dropout));
  }

  /** python_ref/workloads/settings.py writes the same text. */
  private static String labelOf(Double number) {
    if (number == null || number.isInfinite()) {
      return "not set";
    }
    // The formatter alone would round a tie otherwise than Python.
    MathContext digits = new MathContext(7, RoundingMode.HALF_EVEN);
    return String.format(Locale.ROOT, "%.6e", new BigDecimal(number).round(digits).doubleValue());
  }

  static String lower(Enum<?> value) {
    return value.name().toLowerCase(Locale.ROOT);
  }
}
