package ampparity.benchmarks;

import java.util.concurrent.TimeUnit;
import java.util.regex.Pattern;
import org.openjdk.jmh.annotations.Mode;
import org.openjdk.jmh.runner.Runner;
import org.openjdk.jmh.runner.RunnerException;
import org.openjdk.jmh.runner.options.ChainedOptionsBuilder;
import org.openjdk.jmh.runner.options.OptionsBuilder;
import org.openjdk.jmh.runner.options.TimeValue;
import org.openjdk.jmh.runner.options.VerboseMode;

/** Runs one benchmark for {@code amp-parity bench}. */
public final class Jmh {
  private Jmh() {}

  /**
   * Returns the seconds for one call, after a warm-up of the same length. It does not fork, since
   * the caller's JVM is the one that has the chosen libtorch.
   */
  public static double measure(String benchmark, String[] parameters, int milliseconds)
      throws RunnerException {
    ChainedOptionsBuilder options =
        new OptionsBuilder()
            .include("\\." + Pattern.quote(benchmark) + "$")
            .mode(Mode.AverageTime)
            .timeUnit(TimeUnit.SECONDS)
            .forks(0)
            .warmupIterations(1)
            .warmupTime(TimeValue.milliseconds(milliseconds))
            .measurementIterations(1)
            .measurementTime(TimeValue.milliseconds(milliseconds))
            .shouldFailOnError(true)
            .verbosity(VerboseMode.SILENT);
    for (int i = 0; i < parameters.length; i += 2) {
      options.param(parameters[i], parameters[i + 1]);
    }
    return new Runner(options.build()).runSingle().getPrimaryResult().getScore();
  }
}
