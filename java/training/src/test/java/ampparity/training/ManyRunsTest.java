package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;

import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.Test;

class ManyRunsTest {
  /** With the weight cache off and no random ops, since the process shares those two. */
  private static List<Double> train(int variant) {
    List<Double> trace = new ArrayList<>();
    try (PointerScope model = new PointerScope()) {
      Tensor weight =
          torch.linspace(new Scalar(-1), new Scalar(variant), 6).view(3, 2).set_requires_grad(true);
      Tensor inputs = torch.linspace(new Scalar(-2), new Scalar(1), 12).view(4, 3);
      ScalarType dtype = variant % 4 == 3 ? ScalarType.BFloat16 : ScalarType.Half;
      GradScaler scaler = GradScaler.builder().growthInterval(1 + variant).build();
      try (Adam adam = new Adam(new TensorVector(weight), 0.01)) {
        for (int step = 0; step < 200; step++) {
          try (PointerScope scope = new PointerScope()) {
            adam.zeroGrad();
            Tensor loss;
            try (Autocast region = Autocast.open(DeviceType.CPU, dtype, true, false)) {
              loss = torch.mse_loss(inputs.mm(weight), torch.ones(4, 2));
            }
            scaler.scale(loss).backward();
            scaler.step(adam);
            scaler.update();
            trace.addAll(List.of(scaler.getScale(), weight.sum().item_double()));
          }
        }
      }
    }
    return trace;
  }

  @Test
  void eightThreadsGiveWhatEachGivesAlone() throws Exception {
    List<List<Double>> alone = IntStream.range(0, 8).mapToObj(ManyRunsTest::train).toList();
    assertThat(alone).doesNotHaveDuplicates();
    ExecutorService threads = Executors.newFixedThreadPool(8);
    List<CompletableFuture<List<Double>>> together =
        IntStream.range(0, 8)
            .mapToObj(i -> CompletableFuture.supplyAsync(() -> train(i), threads))
            .toList();
    threads.shutdown();
    assertThat(together.stream().map(CompletableFuture::join)).containsExactlyElementsOf(alone);
  }

  @Test
  void aThousandScalersAndOptimizersLeaveNothingBehind() {
    try (PointerScope model = new PointerScope()) {
      Tensor weight = torch.ones(1).set_requires_grad(true);
      long holders = weight.use_count();
      stepOnce(weight, holders); // a thread's first step makes what all its later ones use
      long before = Pointer.totalCount();
      for (int i = 0; i < 1000; i++) {
        stepOnce(weight, holders);
      }
      assertThat(Pointer.totalCount()).isLessThanOrEqualTo(before);
      assertThat(weight.use_count()).isEqualTo(holders);
    }
  }

  private static void stepOnce(Tensor weight, long holders) {
    try (PointerScope scope = new PointerScope();
        Adam adam = new Adam(new TensorVector(weight), 0.1)) {
      GradScaler scaler = GradScaler.builder().build();
      scaler.scale(weight.sum()).backward();
      scaler.step(adam);
      scaler.step(new SGD(new TensorVector(weight), new SGDOptions(0.1)));
      assertThat(weight.use_count()).isGreaterThan(holders);
    }
  }
}
