package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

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

  /** A kernel's last few values round otherwise in bfloat16, so a cut in the wrong place shows. */
  @ParameterizedTest
  @ValueSource(ints = {1, 2, 3})
  void blocksGiveTheBitsOfTheWholeTensorWhereHalvesDoNot(int threads) {
    int before = torch.get_num_threads();
    torch.set_num_threads(threads);
    torch.manual_seed(0);
    try (PointerScope scope = new PointerScope();
        Slot slot = new Slot(torch.randn(threads, 2 * Block.WIDTH + 31).to(ScalarType.BFloat16))) {
      Tensor gradient = torch.randn_like(slot.parameter);
      slot.parameter.mutable_grad().put(gradient);
      Scalar rate = new Scalar(0.3);
      Tensor whole = slot.parameter.add(gradient, rate);
      Tensor halves = slot.parameter.clone();
      for (long start : new long[] {0, Block.WIDTH + 15}) {
        long width = Block.WIDTH + (start == 0 ? 15 : 16);
        halves.narrow(1, start, width).add_(gradient.narrow(1, start, width), rate);
      }
      List<Long> widths = new ArrayList<>();
      Block.forEach(
          slot,
          List.of(),
          block -> widths.add(block.parameter().add_(block.gradient(), rate).size(1)));
      assertThat(widths).containsExactly(Block.WIDTH, Block.WIDTH + 31);
      assertThat(slot.parameter.equal(whole)).isTrue();
      assertThat(halves.equal(whole)).isFalse();
    } finally {
      torch.set_num_threads(before);
    }
  }

  /** Only a large one has its squares floored, and only with an eps that hides the floor. */
  @ParameterizedTest
  @ValueSource(doubles = {1e-8, 2e-10, 1e-10, 1e-11, 1e-13, 1e-20})
  void aLargeParameterWithSubnormalSquaresMovesAsASmallOneDoes(double eps) {
    try (PointerScope scope = new PointerScope()) {
      Tensor small = torch.zeros(64);
      Tensor large = torch.zeros(Block.WIDTH / 64, 64);
      small.mutable_grad().put(torch.logspace(new Scalar(-26), new Scalar(-16), 64));
      large.mutable_grad().put(large.add(small.grad()));
      Adam.Options options = Adam.Options.adam().withEps(eps);
      try (Adam adam = new Adam(new TensorVector(small, large), 1, options)) {
        adam.step();
      }
      assertThat(small.count_nonzero().item_long()).isEqualTo(64);
      assertThat(large.equal(small.expand_as(large))).isTrue();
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
