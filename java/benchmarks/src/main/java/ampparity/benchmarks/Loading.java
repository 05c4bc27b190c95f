package ampparity.benchmarks;

import ampparity.training.Batch;
import ampparity.training.Prefetcher;
import java.util.Iterator;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.LongStream;
import java.util.stream.Stream;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.openjdk.jmh.annotations.Benchmark;
import org.openjdk.jmh.annotations.Param;
import org.openjdk.jmh.annotations.Scope;
import org.openjdk.jmh.annotations.Setup;
import org.openjdk.jmh.annotations.State;
import org.openjdk.jmh.annotations.TearDown;

/** This is a loop in which loading a batch takes as long as training on it: one matrix product. */
@State(Scope.Thread)
public class Loading {
  @Param("true")
  public boolean prefetch;

  /** This says whether loading waits, as for a disk, or computes the same product as a step. */
  @Param("true")
  public boolean waits;

  private PointerScope scope;
  private Tensor raw;
  private long stepNanoseconds;
  private Iterator<Batch> batches;

  @Setup
  public void setUp() {
    torch.set_num_threads(1);
    scope = new PointerScope();
    raw = torch.randn(512, 512);
    long[] times = LongStream.range(0, 21).map(i -> timeOfAStep()).sorted().toArray();
    stepNanoseconds = times[times.length / 2];
    Iterator<Batch> source = Stream.generate(this::load).iterator();
    batches = prefetch ? new Prefetcher(source, new Device("cpu"), 2) : source;
  }

  @TearDown
  public void tearDown() {
    if (batches instanceof Prefetcher prefetcher) {
      prefetcher.close();
    }
    scope.close();
  }

  @Benchmark
  public long step() {
    try (PointerScope step = new PointerScope()) {
      Tensor inputs = batches.next().inputs();
      return inputs.mm(inputs).numel();
    }
  }

  private long timeOfAStep() {
    long start = System.nanoTime();
    raw.mm(raw).close();
    return System.nanoTime() - start;
  }

  private Batch load() {
    if (waits) {
      LockSupport.parkNanos(stepNanoseconds);
      return new Batch(raw.detach(), torch.ones(1));
    }
    torch.init_num_threads(); // or MKL takes all cores on a thread that it has not seen
    return new Batch(raw.mm(raw), torch.ones(1));
  }
}
