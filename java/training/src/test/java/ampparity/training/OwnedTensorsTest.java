package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** A tensor that our API hands out outlives its container. A borrowed one would crash the JVM. */
class OwnedTensorsTest {
  private final PointerScope scope = new PointerScope();
  private final ExportedModel exported =
      ExportedModel.load(Path.of("../../tests/released/version-1/model.safetensors"));
  private final List<Module> models =
      List.of(new Dense(3, 2), new EncoderLayer(4, 2, 8, 0), exported);

  OwnedTensorsTest() throws IOException {
    models.forEach(model -> model.register_buffer("extra", torch.randn(5)));
  }

  @AfterEach
  void close() {
    exported.close();
    scope.close();
  }

  static List<Function<Module, TensorVector>> listings() {
    return List.of(
        Module::parameters, model -> model.parameters(true),
        Module::buffers, model -> model.buffers(false));
  }

  @ParameterizedTest
  @MethodSource("listings")
  void aTensorOutlivesItsVector(Function<Module, TensorVector> listing) {
    for (Module model : models) {
      TensorVector vector = listing.apply(model);
      Tensor expected = vector.get(0).clone();
      List<Tensor> taken = List.of(vector.get(0), vector.front(), vector.get()[0]);
      vector.put(0, torch.zeros(1)).close();
      assertThat(taken).allMatch(tensor -> torch.equal(tensor, expected));
    }
  }

  @ParameterizedTest
  @MethodSource("listings")
  void closingWhatWasHandedOutLeavesNoPointer(Function<Module, TensorVector> listing) {
    long before = Pointer.totalCount();
    for (Module model : models) {
      try (TensorVector vector = listing.apply(model);
          Tensor first = vector.get(0)) {
        assertThat(first.defined()).isTrue();
      }
      NamedTensors.parametersOf(model).values().forEach(Tensor::close);
    }
    assertThat(Pointer.totalCount()).isLessThanOrEqualTo(before); // the collector may free others
  }

  @Test
  void anyModulesNamedParametersOutliveItAndATiedOneComesOnce() {
    Module model = new Module();
    Dense layer = model.register_module("first", new Dense(3, 2));
    model.register_module("again", layer);
    Tensor expected = layer.weight().clone();
    Map<String, Tensor> named = NamedTensors.parametersOf(model);
    model.close();
    layer.close();
    assertThat(named.keySet()).containsExactly("first.weight", "first.bias");
    assertThat(torch.equal(named.get("first.weight"), expected)).isTrue();
  }
}
