package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import ampparity.amp.Autocast;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** A model runs the graph that was made for this call, or says why it has none. */
class CallsTest {
  private static final String CALLS =
      """
      precision: bf16,
      calls: [
        {training: true, gradients: true, precision: bf16, inputs: [X, LABELS], graph: 0},
        {training: false, gradients: true, precision: fp32, inputs: [X], graph: 1},
        {training: false, gradients: false, precision: fp32, inputs: [X], graph: 2},
        {training: false, gradients: true, precision: fp32, inputs: [LABELS], graph: 2},
        {training: false, gradients: true, precision: bf16, inputs: [X], refusal: 'It draws.'}],
      graphs: [
        [{op: return, args: [$1, $0], names: [loss, a]}],
        [{op: return, args: [$0], names: [one]}],
        [{op: return, args: [$0], names: [two]}]]
      """
          .replace("X", "{name: x, dtype: float32, rank: 2}")
          .replace("LABELS", "{name: labels, dtype: int64, rank: 1}");

  private final PointerScope scope = new PointerScope();
  private final Tensor x = torch.ones(2, 3);
  private final Tensor labels = torch.ones(2L).to(ScalarType.Long);
  private ExportedModel model;

  @TempDir Path folder;

  @BeforeEach
  void load() throws IOException {
    model = HandMade.load(folder, CALLS);
  }

  @AfterEach
  void close() {
    model.close();
    scope.close();
  }

  @Test
  void inputsGoByNameOrInOrderAndOutputsKeepTheirOrder() {
    try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
      Map<String, Tensor> sorted = new TreeMap<>(Map.of("labels", labels, "x", x));
      assertThat(model.outputs(sorted).keySet()).containsExactly("loss", "a");
      assertThat(model.forward(sorted).is_same(labels)).isTrue();
      assertThat(model.outputs(x, labels).get(1).is_same(x)).isTrue();
    }
  }

  @Test
  void theGradModeAndTheDtypesChooseTheGraph() {
    model.eval();
    assertThat(model.outputs(Map.of("x", x))).containsOnlyKeys("one");
    assertThat(model.forward(labels).is_same(labels)).isTrue();
    try (NoGradGuard guard = new NoGradGuard()) {
      assertThat(model.outputs(Map.of("x", x))).containsOnlyKeys("two");
    }
  }

  @Test
  void otherInputsAreRefusedWithWhatItTakes() {
    model.eval();
    assertThatIllegalArgumentException()
        .isThrownBy(() -> model.forward(Map.of("y", x)))
        .withMessageStartingWith(
            "In evaluation mode this model takes (x: float32 of rank 2) or (labels: int64 of rank"
                + " 1). It was given y: float32[2, 3].");
    for (List<Tensor> inputs :
        List.of(List.<Tensor>of(), List.of(x, x), List.of(x.t().sum()), List.of(x.gt(x)))) {
      assertThatIllegalArgumentException()
          .isThrownBy(() -> model.forward(inputs.toArray(Tensor[]::new)))
          .withMessageContaining("this model takes");
    }
  }

  @Test
  void inputsThatAreNoTensorsOnTheCpuAreRefused() {
    Tensor closed = torch.ones(2, 3);
    closed.close();
    for (Tensor missing : new Tensor[] {null, new Tensor(), closed}) {
      assertThatIllegalArgumentException()
          .isThrownBy(() -> model.forward(Collections.singletonMap("x", missing)))
          .withMessageStartingWith("The input x is null, closed or undefined.");
    }
    assertThatIllegalArgumentException()
        .isThrownBy(() -> model.forward(x, labels.to(new Device("meta"), ScalarType.Long)))
        .withMessageStartingWith("The input 1 is not on the CPU");
  }

  @Test
  void aStateThatWasNotExportedIsRefused() {
    assertThatIllegalStateException()
        .isThrownBy(() -> model.forward(x, labels))
        .withMessageContaining("exported for BF16, and autocast is set to FP32");
    try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
      try (NoGradGuard guard = new NoGradGuard()) {
        assertThatIllegalStateException()
            .isThrownBy(() -> model.forward(x, labels))
            .withMessageContaining("not exported for training mode with gradients off");
      }
      model.eval();
      assertThatIllegalStateException().isThrownBy(() -> model.forward(x)).withMessage("It draws.");
    }
  }

  @Test
  void otherSettingsAreRefusedUntilPythonsAreUsed() throws IOException {
    try (ExportedModel usual = HandMade.load(folder, "settings: {}")) {
      for (String setting :
          List.of(
              "default_dtype: float64",
              "deterministic: true",
              "mkldnn: false",
              "flash_attention: false",
              "math_attention: false",
              "matmul_precision: medium")) {
        String name = setting.substring(0, setting.indexOf(':'));
        try (ExportedModel other = HandMade.load(folder, "settings: {" + setting + "}")) {
          assertThatIllegalStateException()
              .isThrownBy(() -> other.forward(x))
              .withMessageContainingAll(name, "usePythonsSettings()");
          assertThat(other.usePythonsSettings().forward(x).is_same(x)).isTrue();
          assertThatIllegalStateException()
              .isThrownBy(() -> usual.forward(x))
              .withMessageContaining(name);
        } finally {
          usual.usePythonsSettings();
        }
        assertThat(usual.forward(x).is_same(x)).isTrue();
      }
    }
  }
}
