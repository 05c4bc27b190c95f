package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import java.util.Iterator;
import java.util.List;
import java.util.NoSuchElementException;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.LongFunction;
import java.util.stream.LongStream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

class BatchesTest {
  private final PointerScope scope = new PointerScope();
  private final Device cpu = new Device("cpu");
  private final Batch data = new Batch(torch.arange(new Scalar(10)), torch.arange(new Scalar(10)));

  @AfterEach
  void closeScope() {
    scope.close();
  }

  private static List<Long> rows(Iterator<Batch> batches) {
    try (PointerScope step = new PointerScope()) {
      Tensor inputs = batches.next().inputs();
      return LongStream.range(0, inputs.numel()).mapToObj(i -> inputs.get(i).item_long()).toList();
    }
  }

  private static Iterator<Batch> from(LongFunction<Batch> source, long count) {
    return LongStream.range(0, count).mapToObj(source).iterator();
  }

  private static Batch numbered(long number) {
    return new Batch(torch.full(new long[] {1}, new Scalar(number)), torch.zeros(1));
  }

  @Test
  void anEpochHasEachSampleOnceAndAShortLastBatch() {
    try (ShuffledBatches batches = new ShuffledBatches(data, 4, 0)) {
      List<List<Long>> epoch = List.of(rows(batches), rows(batches), rows(batches));
      assertThat(epoch).map(List::size).containsExactly(4, 4, 2);
      assertThat(epoch.stream().flatMap(List::stream)).doesNotHaveDuplicates();
      assertThat(rows(batches)).isNotEqualTo(epoch.get(0));
      assertThat(rows(batches.from(0, 2))).isEqualTo(epoch.get(0));
      assertThat(rows(batches)).isEqualTo(epoch.get(2));
    }
  }

  @Test
  void thePrefetcherKeepsTheOrderAndEnds() {
    try (Prefetcher batches = new Prefetcher(from(BatchesTest::numbered, 50), cpu, 3)) {
      for (long i = 0; i < 50; i++) {
        assertThat(rows(batches)).containsExactly(i);
      }
      assertThat(batches.hasNext()).isFalse();
      assertThatThrownBy(batches::next).isInstanceOf(NoSuchElementException.class);
    }
  }

  @Test
  void theProducersExceptionComesAfterItsBatches() {
    try (Prefetcher batches = new Prefetcher(from(i -> numbered(1 / (1 - i)), 5), cpu, 3)) {
      assertThat(rows(batches)).containsExactly(1L);
      assertThatThrownBy(batches::next).isInstanceOf(ArithmeticException.class);
      assertThat(batches.hasNext()).isFalse();
    }
  }

  @Test
  void theQueueIsBoundedAndClosingEarlyFreesAll() throws InterruptedException {
    CountDownLatch loaded = new CountDownLatch(5); // one taken, three waiting, one in hand
    AtomicInteger loads = new AtomicInteger();
    long before = Pointer.totalCount();
    Iterator<Batch> source =
        from(
            i -> {
              loads.incrementAndGet();
              loaded.countDown();
              return numbered(i);
            },
            1000);
    try (Prefetcher batches = new Prefetcher(source, cpu, 3)) {
      assertThat(rows(batches)).containsExactly(0L);
      assertThat(loaded.await(30, TimeUnit.SECONDS)).isTrue();
      assertThat(Pointer.totalCount()).isGreaterThan(before);
    }
    assertThat(loads).hasValue(5);
    assertThat(Pointer.totalCount()).isLessThanOrEqualTo(before);
  }

  @Test
  void aSourceThatIsClosedBeforeItsPrefetcherEndsTheBatches() {
    Batch large = new Batch(torch.ones(2000, 500), torch.ones(2000));
    for (int round = 0; round < 30; round++) {
      ShuffledBatches source = new ShuffledBatches(large, 1000, 0);
      try (Prefetcher batches = new Prefetcher(source, cpu, 2)) {
        batches.next().close();
        source.close();
        assertThatThrownBy(() -> LongStream.range(0, 9).forEach(i -> batches.next().close()))
            .isInstanceOf(RuntimeException.class);
      }
    }
  }

  @Test
  void aBatchOnAnotherDeviceIsNamedWithTheModels() {
    Tensor elsewhere = torch.ones(1).to(new Device("meta"), ScalarType.Float);
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Devices.requireTogether(elsewhere, data))
        .withMessageContaining("on cpu, but the model is on meta");
  }

  @Test
  void aDeviceOrPrecisionIsNeverSwappedSilently() {
    assertThat(Devices.choose(" CPU").is_cpu()).isTrue();
    assertThat(Devices.choose("auto").is_cuda()).isEqualTo(torch.cuda_is_available());
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Devices.choose("tpu"))
        .withMessageContaining("cpu, cuda");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> Devices.choose("cuda:99"))
        .withMessageContaining("-gpu");
    assertThat(Precision.defaultFor(new Device("mps"))).isEqualTo(Precision.FP32);
    assertThat(Precision.FP16.warningOn(new Device("mps"))).isPresent();
    if (!torch.cuda_is_available()) {
      assertThatIllegalStateException().isThrownBy(() -> Precision.FP16.autocast(DeviceType.CUDA));
    }
  }
}
