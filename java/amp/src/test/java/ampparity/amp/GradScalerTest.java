package ampparity.amp;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.util.concurrent.FutureTask;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.InferenceMode;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.Test;

/** The rules that only Java has. The test bed holds the rest to torch. */
class GradScalerTest {
  private final GradScaler scaler = GradScaler.builder().initScale(4).build();
  private final Tensor weight = torch.ones(1).set_requires_grad(true);
  private final Optimizer optimizer = newOptimizer();

  private Optimizer newOptimizer() {
    return new SGD(new TensorVector(weight), new SGDOptions(1));
  }

  private void backward(double gradient) {
    try (PointerScope scope = new PointerScope()) {
      weight.mutable_grad().reset();
      scaler.scale(weight.mul(new Scalar(gradient)).sum()).backward();
    }
  }

  @Test
  void theDefaultsAreTorchs() {
    assertThat(GradScaler.builder().build().state())
        .isEqualTo(new GradScaler.State(65536, 2, 0.5, 2000, 0));
  }

  @Test
  void aDisabledScalerSavesNothingAndOnlyADisabledOneLoadsThat() {
    GradScaler disabled = GradScaler.builder().enabled(false).build();
    assertThat(disabled.state()).isNull();
    disabled.load(disabled.state());
    assertThatIllegalArgumentException().isThrownBy(() -> scaler.load(disabled.state()));
  }

  @Test
  void stepSaysWhetherItWasTaken() {
    backward(Double.NaN);
    assertThat(scaler.step(optimizer)).isFalse();
    scaler.update();
    backward(0.25);
    assertThat(scaler.step(optimizer)).isTrue();
    assertThat(GradScaler.builder().enabled(false).build().step(optimizer)).isTrue();
  }

  @Test
  void aScalerFirstUsedInsideAScopeOutlivesIt() {
    for (int step = 0; step < 2; step++) {
      try (PointerScope scope = new PointerScope()) {
        backward(0.25);
        scaler.step(optimizer);
        scaler.update();
      }
      System.gc();
    }
    assertThat(weight.item_float()).isEqualTo(0.5f);
  }

  @Test
  void withNoScopeOpenOnlyTheScaledLossIsLeft() {
    Tensor loss = weight.sum();
    int exact = 0;
    // A collection can lower the count at any time, so most readings must be exact, and none high.
    for (int step = 0; step < 100; step++) {
      backward(step % 2 == 0 ? 0.25 : Double.POSITIVE_INFINITY);
      long before = Pointer.totalCount();
      Tensor scaled = scaler.scale(loss);
      scaler.step(optimizer);
      scaler.update(4);
      long change = Pointer.totalCount() - before;
      scaled.close();
      assertThat(change).isLessThanOrEqualTo(1);
      exact += change == 1 ? 1 : 0;
    }
    assertThat(exact).isGreaterThan(50);
  }

  @Test
  void theScaledLossJoinsTheCallersScope() {
    Tensor scaled;
    try (PointerScope scope = new PointerScope()) {
      scaled = scaler.scale(weight);
      assertThat(scaled.item_float()).isEqualTo(4);
    }
    assertThat(scaled.isNull()).isTrue();
  }

  @Test
  void twoProxiesOfOneOptimizerCountAsOne() {
    backward(0.25);
    scaler.unscale(optimizer);
    assertThat(scaler.step(new Optimizer(optimizer))).isTrue();
    assertThat(weight.item_float()).isEqualTo(0.75f);
    assertThatIllegalStateException().isThrownBy(() -> scaler.step(optimizer));
  }

  @Test
  void aClosedOptimizerIsRefusedAndTheScalerStaysUsable() {
    Optimizer closed = newOptimizer();
    closed.close();
    backward(0.25);
    assertThatIllegalStateException()
        .isThrownBy(() -> scaler.step(closed))
        .withMessageContaining("outside the PointerScope");
    assertThatIllegalStateException().isThrownBy(() -> scaler.unscale(closed));
    assertThatIllegalStateException()
        .isThrownBy(() -> GradScaler.builder().enabled(false).build().step(closed));
    assertThat(scaler.step(optimizer)).isTrue();
  }

  @Test
  void anOptimizerWithNoParametersHasNoGradients() {
    backward(0.25);
    Optimizer empty = new SGD(new TensorVector(), new SGDOptions(1));
    assertThatIllegalStateException()
        .isThrownBy(() -> scaler.step(empty))
        .withMessageContaining("no gradients");
  }

  @Test
  void aClosedLossIsRefused() {
    Tensor loss = weight.sum();
    loss.close();
    assertThatIllegalStateException().isThrownBy(() -> scaler.scale(loss));
  }

  @Test
  void theGapsOfAStridedGradientAreNotWritten() {
    Tensor wide = torch.ones(2).set_requires_grad(true);
    Tensor storage = torch.ones(2, 2);
    wide.mutable_grad().put(storage.select(1, 0));
    backward(0.25);
    scaler.unscale(new SGD(new TensorVector(wide), new SGDOptions(1)));
    assertThat(storage.sum().item_float()).isEqualTo(2.5f);
  }

  @Test
  void aGradientThatIsItselfTrainableIsUnscaledOutsideAutograd() {
    backward(0.25);
    weight.grad().set_requires_grad(true);
    scaler.unscale(optimizer);
    assertThat(weight.grad().is_leaf()).isTrue();
    assertThat(weight.grad().item_float()).isEqualTo(0.25f);
  }

  @Test
  void aComplexGradientIsRefusedBeforeAnyIsTouched() {
    Tensor complex = torch.ones(1).to(ScalarType.ComplexFloat).set_requires_grad(true);
    complex.mutable_grad().put(torch.ones_like(complex));
    backward(0.25);
    Optimizer both = new SGD(new TensorVector(weight, complex), new SGDOptions(1));
    assertThatIllegalArgumentException().isThrownBy(() -> scaler.step(both));
    assertThat(weight.grad().item_float()).isOne();
  }

  @Test
  void aScaleBeyondFloat32IsRefusedAtOnce() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> GradScaler.builder().initScale(1e39).build());
    assertThatIllegalArgumentException()
        .isThrownBy(() -> scaler.load(new GradScaler.State(1e39, 3, 0.25, 1, 1)));
    assertThat(scaler.state()).isEqualTo(new GradScaler.State(4, 2, 0.5, 2000, 0));
  }

  @Test
  void theThreadsOwnSettingsAreLeftAsTheyWere() {
    backward(0.25);
    scaler.step(optimizer);
    assertThat(weight.sum().requires_grad()).isTrue();
  }

  @Test
  void aNewThreadMayUnscaleFirstInInferenceModeAndThenLeavesNoPointer() throws Exception {
    Tensor wide = torch.ones(1).to(torch.ScalarType.Double).set_requires_grad(true);
    Optimizer both = new SGD(new TensorVector(weight, wide), new SGDOptions(1));
    scaler.scale(weight.add(wide).sum()).backward();
    double gradient = weight.grad().item_double() / scaler.getScale() / scaler.getScale();
    FutureTask<Long> leftOver =
        new FutureTask<>(
            () -> {
              try (PointerScope first = new PointerScope();
                  InferenceMode mode = new InferenceMode(true)) {
                scaler.unscale(both);
                scaler.update();
              }
              long before = Pointer.totalCount();
              scaler.unscale(both);
              return Pointer.totalCount() - before;
            });
    new Thread(leftOver).start();
    assertThat(leftOver.get()).isNotPositive();
    assertThat(weight.grad().item_double()).isEqualTo(gradient);
    assertThat(wide.grad().item_double()).isEqualTo(gradient);
  }
}
