package ampparity.testkit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import ampparity.amp.GradScaler;
import ampparity.bridge.AmpPort;
import ampparity.bridge.BundledPort;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Stream;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;
import org.junit.jupiter.api.io.TempDir;
import org.opentest4j.TestAbortedException;

class TestkitTest {
  private static final String FLOOR = "scale-has-no-floor";
  @TempDir Path folder;

  @TestFactory
  Stream<DynamicTest> ourOwnPortPasses() {
    return Testkit.check(new BundledPort());
  }

  @Test
  void aRightPortWithOnlyTheFourMethodsPasses() {
    Map<String, String> outcomes = outcomes(Testkit.check(new Small()), ".*");
    assertThat(outcomes.values()).allMatch(said -> said.matches("passed|not offered: .*"));
    assertThat(outcomes.values().stream().filter("passed"::equals)).hasSizeGreaterThan(90);
    assertThat(outcomes.get("second-unscale")).isEqualTo("not offered: unscale");
  }

  @Test
  void aListFromEitherTorchIsRead() throws IOException {
    Path known = file("nan-factors-are-rejected: in 2.10\nnan-factors-are-accepted: in 2.13");
    assertThat(outcomes(Testkit.check(new Small(), known), "nan-factors.*").values())
        .hasSize(2)
        .satisfiesOnlyOnce(said -> assertThat(said).endsWith("has no answers for it"));
  }

  @Test
  void anEmptyAutocastFails() {
    Small empty =
        new Small() {
          @Override
          public AutoCloseable autocast(
              DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
            return () -> {};
          }
        };
    assertThat(outcomes(Testkit.check(empty), "region-sets.*|operators-follow.*").values())
        .hasSize(2)
        .allMatch(said -> said.contains("differs from torch"));
  }

  @Test
  void aWrongRejectionIsNamedAsThePorts() {
    Small refusing =
        new Small() {
          @Override
          public Scaler newScaler(Settings settings) {
            if (settings.initScale() == 1) {
              throw new IllegalArgumentException("too small");
            }
            return super.newScaler(settings);
          }
        };
    assertThat(outcomes(Testkit.check(refusing), FLOOR).get(FLOOR))
        .contains("after call 1: it rejects the call, and should accept it\n");
  }

  @Test
  void aLeakFails() {
    Small leaking = new Small();
    leaking.leaks = true;
    assertThat(outcomes(Testkit.check(leaking), "memory.*").get("memory-does-not-grow"))
        .startsWith("Small leaks pointers: 1 in each update()");
  }

  @Test
  void aFailureReadsAsInTheCheckAndCanBePinnedFromItsText() throws IOException {
    String said = outcomes(Testkit.check(flooredAt(1)), FLOOR).get(FLOOR);
    assertThat(said.replaceAll(" +\n", "\n").replace("2.13.0", "2.10.0"))
        .startsWith(
            """
            Small differs from torch 2.10.0 after call 4: it has scale = 1.0, and should have 0.5

                1  GradScaler(init_scale=1.0)
                2  backward(gradients=[inf])
                3  step()
                4  update()

                        torch   Small
                scale   0.5     1.0

                torch's rule: The scale has no lower bound.
            """);
    Path known = file(said.substring(said.indexOf(FLOOR)));
    assertThat(outcomes(Testkit.check(flooredAt(1), known), FLOOR).get(FLOOR))
        .isEqualTo("known: YOUR REASON");
    assertThat(outcomes(Testkit.check(flooredAt(0.75), known), FLOOR).get(FLOOR))
        .contains("no longer answers as pinned", "0.5     1.0      0.75")
        .contains("it has scale = 0.75, and should have 1.0");
    assertThat(outcomes(Testkit.check(new Small(), known), FLOOR).get(FLOOR))
        .contains("but passes");
  }

  @Test
  void itReadsTheChecksFilesHoweverTheyWereSaved() throws IOException {
    Path known =
        file(
            """
            \ufeffversion: 2
            edition: 2

            # clamped
            Scale-Has-No-Floor: on purpose
                Call 4: scale = 1.0  # not 0.5, after update()
            found-x: only the search
                {"op":"enter"}
                call 1: rejected = True
            """
                .replace("\n", "\r\n"));
    Map<String, String> outcomes = outcomes(Testkit.check(flooredAt(1), known), ".*floor|found.*");
    assertThat(outcomes.get(FLOOR)).isEqualTo("known: on purpose");
    assertThat(outcomes.get("scale-has-no-small-floor")).contains("differs from torch");
    assertThat(outcomes).containsKey("found-x");
    assertThat(Values.ofPinned("[1e-07 x2, nan, -0.0]")).isEqualTo("[1.0e-7, 1.0e-7, nan, -0.0]");
    Path misspelt = file("scale-has-no-flor: on purpose");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Testkit.check(new Small(), misspelt))
        .withMessageContaining("line 1: there is no case scale-has-no-flor");
  }

  private Path file(String text) throws IOException {
    return Files.writeString(Files.createTempFile(folder, "known", ".txt"), text);
  }

  private static Small flooredAt(double floor) {
    Small port = new Small();
    port.floor = floor;
    return port;
  }

  private static Map<String, String> outcomes(Stream<DynamicTest> tests, String names) {
    Map<String, String> outcomes = new TreeMap<>();
    for (DynamicTest test : tests.filter(each -> each.getDisplayName().matches(names)).toList()) {
      try {
        test.getExecutable().execute();
        outcomes.put(test.getDisplayName(), "passed");
      } catch (AssertionError | TestAbortedException said) {
        outcomes.put(test.getDisplayName(), said.getMessage());
      } catch (Throwable crash) {
        throw new IllegalStateException(crash);
      }
    }
    return outcomes;
  }

  private static class Small implements AmpPort {
    double floor = Double.NaN;
    boolean leaks;

    @Override
    public AutoCloseable autocast(
        DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
      return null;
    }

    @Override
    public Scaler newScaler(Settings settings) {
      GradScaler scaler =
          GradScaler.builder()
              .guarded(false)
              .initScale(settings.initScale())
              .growthFactor(settings.growthFactor())
              .backoffFactor(settings.backoffFactor())
              .growthInterval(settings.growthInterval())
              .enabled(settings.enabled())
              .build();
      return new Scaler() {
        @Override
        public Tensor scale(Tensor loss) {
          return scaler.scale(loss);
        }

        @Override
        public void step(Optimizer optimizer) {
          scaler.step(optimizer);
        }

        @Override
        public void update() {
          scaler.update();
          if (scaler.getScale() < floor) {
            scaler.update(floor);
          }
          if (leaks) {
            torch.ones(1).retainReference();
          }
        }

        @Override
        public double getScale() {
          return scaler.getScale();
        }
      };
    }
  }
}
