package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.GradScaler;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.io.StringWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

/** The test bed holds the rest of a trace to Python's. */
class RecorderTest {
  private final PointerScope scope = new PointerScope();
  private final GradScaler scaler = GradScaler.builder().enabled(false).build();
  private Dense model;
  private Sgd optimizer;
  private Path file;

  @BeforeEach
  void start(@TempDir Path folder) {
    file = folder.resolve("trace.jsonl");
    restartAt(0);
  }

  @AfterEach
  void close() {
    optimizer.close();
    scope.close();
  }

  @Test
  void aParameterThatOnlyAnOptimizerHasIsRecordedEvenIfThatClosesFirst() throws IOException {
    TensorVector temperature = new TensorVector(torch.ones(1));
    Sgd ours = new Sgd(temperature, 0.1);
    SGD stock = new SGD(new TensorVector(model.weight(), torch.ones(2)), new SGDOptions(1));
    try (Recorder recorder = new Recorder(file, model, List.of(ours, stock), scaler).every(9);
        ours) {
      recorder.record(1.0);
    }
    assertThat(Files.readAllLines(file).get(3))
        .contains("outside the model #1", "outside the model #2")
        .doesNotContain("#3");
  }

  @Test
  void namedInputsAreNumberedWhenTheyComeAgain() throws IOException {
    try (Recorder recorder = new Recorder(file, model, List.of(), scaler)) {
      recorder.inputs(Map.of("x", torch.ones(1), "y", torch.ones(2)));
      recorder.inputs(Map.of("x", torch.ones(3), "y", torch.ones(4)));
      recorder.record(1.0);
    }
    JsonObject inputs = lastLine().getAsJsonObject("inputs");
    assertThat(inputs.keySet()).containsExactlyInAnyOrder("x", "y", "x #2", "y #2");
    assertThat(inputs.getAsJsonObject("x #2").get("sum").getAsDouble()).isEqualTo(3);
  }

  /** As loading a checkpoint of that step would. */
  private void restartAt(int step) {
    if (optimizer != null) {
      optimizer.close();
    }
    torch.manual_seed(0);
    model = new Dense(3, 2);
    optimizer = new Sgd(model.parameters(), 0.1);
    for (int i = 0; i < step; i++) {
      step();
    }
  }

  private Tensor step() {
    optimizer.zeroGrad();
    Tensor loss = model.forward(torch.randn(3)).square().sum();
    loss.backward();
    optimizer.step();
    return loss;
  }

  private Recorder recorded(int from, int to, int every) throws IOException {
    restartAt(from);
    Recorder recorder = new Recorder(file, model, List.of(optimizer), scaler, from).every(every);
    for (int i = from; i < to; i++) {
      recorder.inputs(torch.ones(i + 1L));
      recorder.record(step());
    }
    return recorder;
  }

  private String traceOf(int from, int to, int every) throws IOException {
    recorded(from, to, every).close();
    return Files.readString(file);
  }

  private JsonObject lastLine() throws IOException {
    List<String> lines = Files.readAllLines(file);
    return JsonParser.parseString(lines.get(lines.size() - 1)).getAsJsonObject();
  }

  @Test
  void closingRepeatsAnUnsampledLastStepInFullAndOnlyOnce() throws IOException {
    assertThat(traceOf(0, 5, 1)).hasLineCount(7).contains("\"version\":2");
    JsonObject inFull = lastLine();
    Recorder recorder = recorded(0, 5, 3);
    assertThat(lastLine().keySet()).doesNotContain("parameters");
    recorder.close();
    recorder.close();
    assertThat(lastLine()).isEqualTo(inFull);
    assertThat(Files.readString(file)).hasLineCount(8);
  }

  @Test
  void closingLeavesOutWhatIsNoLongerTheLastStepsOwn() throws IOException {
    try (Recorder recorder = recorded(0, 5, 3)) {
      model.zero_grad(false);
    }
    assertThat(lastLine().keySet()).contains("parameters").doesNotContain("gradients");
    for (Runnable after : List.<Runnable>of(this::step, () -> model.close())) {
      try (Recorder recorder = recorded(0, 5, 3)) {
        after.run();
      }
      assertThat(lastLine().keySet()).contains("losses").doesNotContain("parameters");
    }
  }

  @ParameterizedTest
  @CsvSource({"4, 4, 1", "6, 4, 1", "4, 4, 3", "5, 4, 3", "3, 3, 3", "8, 8, 3"})
  void aResumedRunLeavesTheTraceOfOneThatNeverStopped(int stop, int resume, int every)
      throws IOException {
    String unbroken = traceOf(0, 8, every);
    traceOf(0, stop, every);
    assertThat(traceOf(resume, 8, every)).isEqualTo(unbroken);
  }

  @Test
  void neitherAnEditorNorHalfALastLineHindersThat() throws IOException {
    String unbroken = traceOf(0, 8, 1);
    String edited = "\uFEFF" + traceOf(0, 4, 1).replace("\n", "\r\n\r\n");
    Files.writeString(file, edited + "{\"step\":5,\"sca");
    assertThat(traceOf(4, 8, 1)).isEqualTo(unbroken);
    Files.writeString(file, traceOf(0, 4, 1).strip());
    assertThat(traceOf(4, 8, 1)).isEqualTo(unbroken);
  }

  @Test
  void aTraceThatEndsBeforeTheResumeKeepsItsSteps() throws IOException {
    String earlier = traceOf(0, 2, 1);
    Files.delete(file);
    String later = traceOf(4, 6, 1);
    Files.writeString(file, earlier);
    assertThat(traceOf(4, 6, 1)).isEqualTo(earlier + later.substring(later.indexOf('\n') + 1));
  }

  @Test
  void anotherRunsTraceAndADamagedOneAreKept() throws IOException {
    String trace = traceOf(0, 6, 1);
    Map<String, String> refusals =
        Map.of(
            trace,
            "other weights at step 4",
            trace.replace("{\"step\":2", "{"),
            "damaged in line 4");
    for (String content : refusals.keySet()) {
      Files.writeString(file, content);
      assertThatThrownBy(() -> new Recorder(file, model, List.of(optimizer), scaler, 4))
          .hasMessageContaining(refusals.get(content));
      assertThat(file).hasContent(content);
    }
  }

  @Test
  void aBadArgumentIsRefusedBeforeAnythingIsWritten() throws IOException {
    String trace = traceOf(0, 2, 1);
    Map<String, ThrowingCallable> calls =
        Map.of(
            "scaler is null", () -> new Recorder(file, model, List.of(), null),
            "model is null", () -> new Recorder(file, null, List.of(), scaler),
            "optimizers are null", () -> new Recorder(file, model, null, scaler),
            "is no optimizer", () -> new Recorder(file, model, List.of("Adam"), scaler),
            "at least 0", () -> new Recorder(file, model, List.of(), scaler, -1));
    calls.forEach(
        (words, call) -> {
          assertThatIllegalArgumentException().isThrownBy(call).withMessageContaining(words);
          assertThat(file).hasContent(trace);
        });
  }

  @Test
  void eachStepHasThePrecisionOfItsOwnRegions() throws IOException {
    StringWriter trace = new StringWriter();
    try (Recorder recorder = new Recorder(trace, new Module(), List.of(), scaler, 0)) {
      for (Precision precision : List.of(Precision.FP16, Precision.FP32, Precision.BF16)) {
        precision.autocast(DeviceType.CPU).close();
        recorder.record(1.0);
      }
    }
    assertThat(trace.toString()).containsSubsequence("\"float16\"", "\"float32\"", "\"bfloat16\"");
  }
}
