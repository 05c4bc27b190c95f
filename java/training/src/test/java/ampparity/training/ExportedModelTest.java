package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.Autocast;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** On a stored file of version 1 and torch 2.10, which every later release and binding opens. */
class ExportedModelTest {
  private static final Path STORED = Path.of("../../tests/released/version-1");

  private final PointerScope scope = new PointerScope();
  private final ExportedModel model =
      ExportedModel.load(STORED.resolve("model.safetensors")).acceptOtherLibtorch();
  private final Map<String, Tensor> data = Safetensors.read(STORED.resolve("batch.safetensors"));
  private final Tensor[] batch = {data.get("0"), data.get("1"), data.get("2")};

  @TempDir Path folder;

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
  void theStoredFileOfVersion2PredictsTheSameFromTheSameWeights() throws IOException {
    Checkpoint.saveWeights(folder.resolve("weights"), model);
    Path file = STORED.resolveSibling("version-2").resolve("model.safetensors");
    try (ExportedModel later = ExportedModel.load(file).acceptOtherLibtorch();
        Autocast region = later.precision().autocast(DeviceType.CPU)) {
      Checkpoint.loadWeights(folder.resolve("weights"), later);
      NamedTensors.buffersOf(later).get("angles").copy_(model.buffers().get(0)); // it is not saved
      model.eval();
      later.eval();
      assertThat(torch.equal(later.outputs(batch).get(1), outputs(batch).get(1))).isTrue();
      later.train(true);
      assertThat(torch.equal(later.outputs(batch).get(1), outputs(batch).get(1))).isFalse();
    }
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
  void aFileOfAnotherLibtorchOpensWholeAndRunsOnlyIfThatIsAccepted() throws IOException {
    String binding = Tensor.class.getPackage().getImplementationVersion().split("-", 2)[0];
    try (ExportedModel same = asIfExportedWith(binding);
        ExportedModel other = asIfExportedWith("2.1.0");
        Autocast region = model.precision().autocast(DeviceType.CPU)) {
      same.eval();
      other.eval();
      Tensor loss = same.forward(batch);
      assertThatIllegalStateException()
          .isThrownBy(() -> other.forward(batch))
          .withMessageContainingAll("torch 2.1.0, and libtorch " + binding, "acceptOtherLibtorch");
      assertThat(torch.equal(other.acceptOtherLibtorch().forward(batch), loss)).isTrue();
    }
  }

  private ExportedModel asIfExportedWith(String libtorch) throws IOException {
    Path stored = STORED.resolve("model.safetensors");
    try (SafetensorsReader reader = SafetensorsReader.open(stored)) {
      String description = reader.metadata().get("model").replace("2.10.0", libtorch);
      return HandMade.load(folder, "1", Safetensors.read(stored), description);
    }
  }

  /** In Python the modules are words, mask, body and head. The head shares the others' tensors. */
  @Test
  void parametersAndBuffersComeInPythonsOrderAndEachOnce() throws IOException {
    String description =
        """
        {precision: fp32, libtorch: '', weights: [
          {name: 'words.weight', role: parameter, aliases: ['head.weight']},
          {name: 'body.weight', role: parameter, aliases: []},
          {name: 'head.bias', role: parameter, aliases: []},
          {name: 'mask.ones', role: buffer, aliases: ['head.ones']},
          {name: 'body.mean', role: buffer, aliases: []}]}
        """;
    Map<String, Tensor> tensors = new HashMap<>();
    for (String name :
        List.of("words.weight", "body.weight", "head.bias", "mask.ones", "body.mean")) {
      tensors.put(name, torch.zeros(tensors.size() + 1L));
    }
    try (ExportedModel tied = HandMade.load(folder, "2", tensors, description)) {
      assertThat(sizes(tied.parameters())).containsExactly(1L, 2L, 3L);
      assertThat(sizes(tied.buffers())).containsExactly(4L, 5L);
      Checkpoint.saveWeights(folder.resolve("weights"), tied);
    }
    assertThat(Safetensors.read(folder.resolve("weights")))
        .containsKeys("head.weight", "head.ones");
  }

  private static List<Long> sizes(TensorVector tensors) {
    return Arrays.stream(tensors.get()).map(Tensor::numel).toList();
  }

  @Test
  void aSubmoduleInAnotherModeIsRefused() {
    model.named_children().get("mix").eval();
    assertThatIllegalStateException()
        .isThrownBy(() -> outputs(batch))
        .withMessageContainingAll("mix is in evaluation mode", "in Python before the export");
    model.train(true);
    assertThat(outputs(batch)).hasSize(2);
  }

  @Test
  void convertedWeightsAreRefused() {
    model.to(ScalarType.Double, false);
    assertThatIllegalStateException()
        .isThrownBy(() -> outputs(batch))
        .withMessageContaining("words.weight has been converted to float64");
  }

  @Test
  void movedWeightsAreRefused() {
    // Module.to would do this for a GPU. It refuses the only other device that is always there.
    Tensor moved = torch.ones(1L).to(new Device("meta"), ScalarType.Float);
    model.parameters().get(1).unsafeGetTensorImpl().shallow_copy_from(moved.getIntrusivePtr());
    assertThatIllegalStateException()
        .isThrownBy(() -> outputs(batch))
        .withMessageContaining("places.weight has been moved");
  }

  @Test
  void otherInputsOtherFilesAndAClosedModelAreRefused() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> outputs(batch[0]))
        .withMessageContaining("It was given int64[4, 6]");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> model.forward(data))
        .withMessageContaining("Give them in order");
    assertThatThrownBy(() -> ExportedModel.load(STORED.resolve("batch.safetensors")))
        .hasMessageContaining("is no exported model");
    model.close();
    assertThatIllegalStateException().isThrownBy(() -> outputs(batch));
  }
}
