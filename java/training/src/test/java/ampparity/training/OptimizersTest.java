package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.time.Duration;
import java.util.Map;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.Test;

/** The rules that only Java has. The test bed holds the arithmetic to Python's. */
class OptimizersTest {
  @Test
  void anOptimizerOutlivesTheScopesOfItsStepsAndFreesAllWhenClosed() {
    try (PointerScope model = new PointerScope()) {
      Dense layer = new Dense(2, 1);
      TensorVector parameters = layer.parameters();
      long before = Pointer.totalCount();
      Adam adam = new Adam(parameters, 0.1);
      float start = Float.NaN;
      for (int step = 0; step < 3; step++) {
        try (PointerScope scope = new PointerScope()) {
          start = layer.bias().item_float();
          adam.zeroGrad();
          layer.forward(torch.ones(2)).sum().backward();
          adam.step();
        }
        System.gc();
      }
      assertThat(Pointer.totalCount()).isGreaterThan(before);
      adam.close();
      adam.close();
      assertThat(Pointer.totalCount()).isLessThanOrEqualTo(before);
      assertThat(layer.bias().item_float()).isLessThan(start);
      assertThatIllegalStateException().isThrownBy(adam::step).withMessageContaining("closed");
    }
  }

  @Test
  void largeParametersThatShareTheScratchMoveAsSmallOnesDo() {
    try (PointerScope scope = new PointerScope()) {
      Tensor[] large = {torch.randn(1024, 1024), torch.randn(1024, 2048).t()};
      Tensor[] small = {large[0].narrow(0, 0, 64).clone(), large[1].narrow(0, 0, 64).clone()};
      TensorVector all = new TensorVector(large[0], large[1], small[0], small[1]);
      for (Tensor parameter : all.get()) {
        parameter.requires_grad_(true).square().sum().backward();
      }
      try (Adam adam = new Adam(all, 0.1)) {
        adam.step();
        adam.step();
      }
      assertThat(large[0].narrow(0, 0, 64).equal(small[0])).isTrue();
      assertThat(large[1].narrow(0, 0, 64).equal(small[1])).isTrue();
    }
  }

  @Test
  void badOptionsAndRepeatedParametersAreRefused() {
    TensorVector parameters = new TensorVector(torch.ones(1).set_requires_grad(true));
    try (Sgd sgd = new Sgd(parameters, 0.1)) {
      assertThatIllegalArgumentException()
          .isThrownBy(() -> sgd.addGroup(parameters, 0.1, Sgd.Options.defaults()));
      assertThatIllegalArgumentException().isThrownBy(() -> sgd.setLearningRate(0, Double.NaN));
      assertThat(sgd.parameters().size()).isOne();
    }
    assertThatIllegalArgumentException().isThrownBy(() -> new Sgd(parameters, -1));
    assertThatIllegalArgumentException()
        .isThrownBy(() -> new Adam(parameters, 0.1, Adam.Options.adam().withBetas(1, 0.9)));
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Adam.Options.adam().withBetas(torch.zeros(2), torch.zeros(2)));
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Sgd.Options.defaults().withNesterov(true));
  }

  /** OneCycleLR does both after its last step. */
  @Test
  void aScheduleMayEndBelowZeroOrWithABetaThatNoStepCanUse() {
    try (PointerScope scope = new PointerScope();
        Adam adam = new Adam(new Dense(1, 1).parameters(), 0.1)) {
      adam.setLearningRate(0, -1e-3);
      adam.setOptions(0, Adam.Options.adam().withBetas(1.02, 0.9));
      assertThat(adam.getLearningRate(0)).isNegative();
      assertThatIllegalArgumentException().isThrownBy(adam::step).withMessageContaining("betas");
    }
  }

  @Test
  void aParameterOutlivesTheOptimizerThatHandedItOut() {
    try (PointerScope scope = new PointerScope()) {
      Tensor weight = torch.ones(3).set_requires_grad(true);
      Tensor taken;
      try (Sgd sgd = new Sgd(new TensorVector(weight), 0.1)) {
        taken = sgd.parameters().get(0);
      }
      assertThat(taken.referenceCount()).as("a borrowed handle has no count").isPositive();
      assertThat(taken.equal(weight)).isTrue();
    }
  }

  @Test
  void aLayerThatIsUsedTwiceCountsOnce() {
    try (PointerScope scope = new PointerScope()) {
      Tensor weight = torch.ones(1).set_requires_grad(true);
      weight.add(weight).sum().backward();
      TensorVector twice = new TensorVector(weight, weight);
      assertThat(Gradients.clipNorm(twice, 1)).isEqualTo(2);
      try (Adam adam = new Adam(twice, 0.1)) {
        assertThat(adam.parameters().size()).isOne();
      }
    }
  }

  @Test
  void adamRefusesComplexParameters() {
    TensorVector parameters = new TensorVector(torch.ones(1).to(torch.ScalarType.ComplexFloat));
    assertThatIllegalArgumentException()
        .isThrownBy(() -> new Adam(parameters, 0.1))
        .withMessageContaining("complex");
  }

  @Test
  void ranksSayWhichVariableIsWrong() {
    Duration timeout = Duration.ofSeconds(1);
    assertThat(DataParallel.join(Map.of(), timeout).size()).isOne();
    assertThatIllegalArgumentException()
        .isThrownBy(() -> DataParallel.join(Map.of("WORLD_SIZE", "2", "RANK", "2"), timeout))
        .withMessage("RANK must be from 0 to 1, not 2");
  }
}
