package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.Autocast;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** On a stored file of version 1, which every later release must open. */
class ExportedModelTest {
  private static final Path STORED = Path.of("../../tests/released/version-1");

  private final PointerScope scope = new PointerScope();
  private final ExportedModel model = ExportedModel.load(STORED.resolve("model.safetensors"));
  private final Map<String, Tensor> data = Safetensors.read(STORED.resolve("batch.safetensors"));
  private final Tensor[] batch = {data.get("0"), data.get("1"), data.get("2")};

  ExportedModelTest() throws IOException {}

  @AfterEach
  void close() {
    model.close();
    scope.close();
  }

  private List<Tensor> outputs(Tensor... inputs) {
    try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
      return model.outputs(inputs);
    }
  }

  @Test
  void itTrainsWithDropoutAndEvaluatesWithout() {
    List<Tensor> first = outputs(batch);
    assertThat(first.get(1).scalar_type().intern()).isEqualTo(ScalarType.BFloat16);
    assertThat(torch.equal(first.get(1), outputs(batch).get(1))).isFalse();
    try (Adam adam = new Adam(model.parameters(), 0.02)) {
      for (int step = 0; step < 20; step++) {
        adam.zeroGrad();
        outputs(batch).get(0).backward();
        adam.step();
      }
    }
    model.eval();
    assertThat(torch.equal(outputs(batch).get(1), outputs(batch).get(1))).isTrue();
    assertThat(outputs(batch).get(0).item_float()).isLessThan(first.get(0).item_float() / 2);
  }

  @Test
  void anotherPrecisionIsAnErrorAndNoDrift() {
    for (Precision other : List.of(Precision.FP32, Precision.FP16)) {
      try (Autocast region = other.autocast(DeviceType.CPU)) {
        assertThatIllegalStateException()
            .isThrownBy(() -> model.forward(batch))
            .withMessageContaining("exported for BF16, and autocast is set to " + other);
      }
    }
  }

  @Test
  void otherInputsOtherFilesAndAClosedModelAreRefused() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> outputs(batch[0]))
        .withMessageContaining("It was given int64[4, 6]");
    assertThatThrownBy(() -> ExportedModel.load(STORED.resolve("batch.safetensors")))
        .hasMessageContaining("is no exported model");
    model.close();
    assertThatIllegalStateException().isThrownBy(() -> outputs(batch));
  }
}
