package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.logging.Logger;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;

/** A save with inf or NaN in it never replaces a good one. */
class SpoilageTest {
  private final PointerScope scope = new PointerScope();
  private final Dense model = new Dense(3, 2);
  private final Tensor statistic = model.register_buffer("statistic", torch.ones(2));
  private final Adam optimizer = new Adam(model.parameters(), 0.1);
  private final List<String> warnings = new ArrayList<>();
  private final Logger logger = Logger.getLogger(Checkpoint.class.getName());
  private Path file;
  private Path weights;

  @BeforeEach
  void prepare(@TempDir Path folder) {
    file = folder.resolve("run.safetensors");
    weights = folder.resolve("weights.safetensors");
    logger.setFilter(entry -> !warnings.add(entry.getMessage()));
  }

  @AfterEach
  void close() {
    logger.setFilter(null);
    optimizer.close();
    scope.close();
  }

  private void save() throws IOException {
    new Checkpoint(model, List.of(optimizer), GradScaler.builder().build())
        .save(file, new Checkpoint.Progress(0, 0, Map.of()));
  }

  @Test
  void notBehindAWrapperOfPythons() throws IOException {
    Module wrapped = new Module();
    wrapped.register_module("module", model);
    Checkpoint.saveWeights(weights, wrapped);
    plant(model.weight(), Double.NEGATIVE_INFINITY);
    assertKept(weights, () -> Checkpoint.saveWeights(weights, model), "weight");
  }

  private static void plant(Tensor tensor, double value) {
    tensor.detach().view(-1).select(0, 1).fill_(new Scalar(value));
  }

  private static void assertKept(Path file, ThrowingCallable save, String name) throws IOException {
    byte[] good = Files.readAllBytes(file);
    assertThatThrownBy(save).hasMessageContainingAll("is kept as it was", name, "another name");
    assertThat(file).hasBinaryContent(good);
  }

  @ParameterizedTest
  @ValueSource(doubles = {Double.NaN, Double.POSITIVE_INFINITY, Double.NEGATIVE_INFINITY})
  void notInAWeightOrABuffer(double odd) throws IOException {
    Map<String, Tensor> parts = Map.of("weight", model.weight(), "statistic", statistic);
    for (String name : parts.keySet()) {
      save();
      Checkpoint.saveWeights(weights, model);
      plant(parts.get(name), odd);
      assertKept(file, this::save, "model." + name);
      assertKept(weights, () -> Checkpoint.saveWeights(weights, model), name);
      plant(parts.get(name), 1);
    }
  }

  @ParameterizedTest
  @ValueSource(doubles = {Double.NaN, Double.POSITIVE_INFINITY})
  void notInOptimizerStateWhetherTheGoodOneHasThatYetOrNot(double odd) throws IOException {
    save();
    model.forward(torch.ones(3)).sum().backward();
    optimizer.step();
    Tensor squares = optimizer.slots().get(0).state().get("exp_avg_sq");
    plant(squares, odd);
    assertKept(file, this::save, "exp_avg_sq");
    plant(squares, 1);
    save();
    plant(squares, odd);
    assertKept(file, this::save, "exp_avg_sq");
  }

  @ParameterizedTest
  @EnumSource(names = {"Half", "BFloat16", "Double", "ComplexFloat", "Float8_e4m3fn"})
  void notInAnyDtype(ScalarType dtype) throws IOException {
    Tensor large = torch.full(new long[] {1000}, new Scalar(400.0)); // its sum overflows in Half
    Safetensors.write(file, Map.of("t", torch.ones(1).to(dtype)));
    Safetensors.write(file, Map.of("t", large.to(dtype)));
    plant(large, Double.NaN);
    assertKept(file, () -> Safetensors.write(file, Map.of("t", large.to(dtype))), "in t.");
  }

  @Test
  void aMaskThatIsInfiniteByDesignSavesUntilItIsSpoilt() throws IOException {
    save();
    Tensor mask = model.register_buffer("mask", torch.zeros(2).log());
    save();
    save();
    assertThat(torch.equal(Safetensors.read(file).get("model.mask"), mask)).isTrue();
    assertThat(warnings).isEmpty();
    plant(mask, Double.NaN);
    assertKept(file, this::save, "model.mask");
  }

  @Test
  void onANewPathItSavesWithAWarningAndAGoodOneReplacesIt() throws IOException {
    plant(model.weight(), Double.NaN);
    save();
    assertThat(Safetensors.read(file).get("model.weight").isnan().any().item_bool()).isTrue();
    plant(model.weight(), 1);
    save();
    assertThat(Safetensors.read(file).get("model.weight").isnan().any().item_bool()).isFalse();
    assertThat(warnings).singleElement().asString().contains("with NaN in model.weight");
  }
}
