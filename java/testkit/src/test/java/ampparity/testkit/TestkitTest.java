package ampparity.testkit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.catchThrowable;

import ampparity.amp.GradScaler;
import ampparity.bridge.AmpPort;
import ampparity.bridge.BundledPort;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.opentest4j.TestAbortedException;

class TestkitTest {
  private static final String FLOOR = "scale-has-no-floor";
  private static final String LEAK = "memory-does-not-grow";
  private static final Path RELEASED = Path.of("../../tests/released");
  @TempDir Path folder;

  @TestFactory
  Stream<DynamicTest> ourOwnPortPasses() {
    return Testkit.check(new BundledPort());
  }

  @Test
  void aRightPortWithOnlyTheFourMethodsPasses() {
    Map<String, String> outcomes = outcomes(Testkit.check(new Small()), "(?!memory).*");
    assertThat(outcomes.values()).allMatch(said -> said.matches("passed|not offered: .*"));
    assertThat(outcomes.values().stream().filter("passed"::equals)).hasSizeGreaterThan(90);
    assertThat(outcomes.get("second-unscale")).isEqualTo("not offered: unscale");
  }

  @Tag("long")
  @Test
  void aRightPortWithOnlyTheFourMethodsDoesNotLeak() {
    assertThat(outcomes(Testkit.check(new Small()), LEAK)).containsValue("passed");
  }

  @Test
  void aListFromEitherTorchIsRead() throws IOException {
    Path known = file("nan-factors-are-rejected: in 2.10\nnan-factors-are-accepted: in 2.13");
    assertThat(outcomes(Testkit.check(new Small(), known), "nan-factors.*").values())
        .hasSize(2)
        .satisfiesOnlyOnce(said -> assertThat(said).endsWith("has no answers for it"));
  }

  @Test
  void aPinThatTheVectorsCannotSeeIsNotStale() throws IOException {
    String name = "widest-operators-promote";
    for (String path : List.of("autocast.cache_enabled", "rejected")) {
      Path known = file(name + ": meant\ncall 1: " + path + " = True");
      String said = outcomes(Testkit.check(new BundledPort(), known), name).get(name);
      assertThat(said.equals("known: meant")).isEqualTo(path.startsWith("autocast"));
    }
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
  void aLeakFailsUnlessItIsPinned() throws IOException {
    assertThat(leakingWith("")).startsWith("Small leaks pointers: 1 in each update()");
    String said = leakingWith(LEAK + ": we know");
    assertThat(said).contains("not pinned", "call 1: leak = pointers; 1 in update()\n");
    String pinned = said.substring(said.indexOf(LEAK));
    assertThat(leakingWith(pinned)).isEqualTo("known: we know");
    assertThat(leakingWith(pinned.replace("1 in", "2 in"))).startsWith("Small leaks pointers");
  }

  /** A planted leak is plain at once. The longer rounds are for telling it from a cache. */
  private String leakingWith(String list) throws IOException {
    Vectors.Memory whole = Vectors.of("2.10.0").memory();
    var brief = new Vectors.Memory(LEAK, whole.rule(), List.of(1), whole.windows(), whole.loops());
    Vectors vectors = new Vectors("2.10.0", List.of(), List.of(), List.of(), brief);
    Grader grader = new Grader(new Subject(leaking()), vectors, KnownFailures.read(file(list)));
    return catchThrowable(grader::gradeMemory).getMessage();
  }

  @Tag("long")
  @Test
  void aLeakIsStillOneAfterTheLongestRound() {
    assertThat(outcomes(Testkit.check(leaking()), LEAK).get(LEAK))
        .startsWith("Small leaks pointers: 1 in each update()");
  }

  @Test
  void aListOfVersion1OpensButExcusesNothing() {
    Path known = RELEASED.resolve("2e677df/known/floor-at-1.txt");
    assertThat(outcomes(Testkit.check(flooredAt(1), known), FLOOR).get(FLOOR))
        .contains("differs from torch", "It is listed, but its answers are not pinned.")
        .contains("amp-parity check --java '" + Small.class.getName() + "' --classpath ")
        .contains("--write-known-failures " + known, FLOOR + ": on purpose\n");
  }

  @Test
  void everyStoredListOpens() throws IOException {
    Vectors vectors = Vectors.of("2.10.0");
    try (Stream<Path> files = Files.walk(RELEASED)) {
      assertThat(files.filter(file -> file.toString().matches(".*/known[^/]*/[^/]*txt")))
          .hasSizeGreaterThan(5)
          .allSatisfy(file -> KnownFailures.read(file).requireCasesAmong(vectors));
    }
  }

  @Test
  void theEntriesOfTheSearchArePassedOver() throws IOException {
    Path known =
        file(
            """
            version: 3

            search-scaler-1: on purpose
                seed 0: 3fa1c09e=77d0e2b4a1c3 90bb12aa=0c1d2e3f4a5b
                seed 7: 3fa1c09e=77d0e2b4a1c3

            scale-has-no-floor: on purpose
                call 4: scale = 1.0
            """);
    assertThat(outcomes(Testkit.check(flooredAt(1), known), "search.*|" + FLOOR))
        .containsEntry(FLOOR, "known: on purpose")
        .hasEntrySatisfying("search-scaler-1", said -> assertThat(said).contains("no answers"));
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = '|',
      textBlock =
          """
          version: 4                                   | line 1: only versions 1 to 3 are known
          scale-has-no-flor: why                       | line 1: there is no case scale-has-no-flor
          scale-has-no-floor: why~call 999: scale = 1  | has fewer calls than are pinned
          scale-has-no-floor: why~seed 0: 3fa1=77d0    | line 2: there is no case seed
          scale-has-no-floor: caf\u00e9                 | is not UTF-8
          """)
  void aBadListIsRefused(String lines, String message) throws IOException {
    Path known = Files.writeString(file(""), lines.replace('~', '\n'), StandardCharsets.ISO_8859_1);
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Testkit.check(new Small(), known))
        .withMessageContaining(message);
  }

  @Test
  void theLaterTorchHasOnlyItsChanges() {
    Map<String, Vectors.Case> older = byName(Vectors.of("2.10.0"));
    Map<String, Vectors.Case> later = byName(Vectors.of("2.13.0"));
    assertThat(later.keySet()).contains("nan-factors-are-accepted");
    assertThat(later.keySet()).doesNotContain("nan-factors-are-rejected");
    assertThat(later.get(FLOOR)).isEqualTo(older.get(FLOOR));
    assertThat(later.get("float32-operators-stay-wide"))
        .isNotEqualTo(older.get("float32-operators-stay-wide"));
  }

  private static Map<String, Vectors.Case> byName(Vectors vectors) {
    return vectors.cases().stream().collect(Collectors.toMap(Vectors.Case::name, each -> each));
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
  }

  private Path file(String text) throws IOException {
    return Files.writeString(Files.createTempFile(folder, "known", ".txt"), text);
  }

  private static Small leaking() {
    Small port = new Small();
    port.leaks = true;
    return port;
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
