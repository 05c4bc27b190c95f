package ampparity.benchmarks;

import ampparity.training.Batch;
import ampparity.training.Prefetcher;
import java.util.Iterator;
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

/** A loop in which loading a batch and training on it are the same work: one matrix product. */
@State(Scope.Thread)
public class Loading {
  @Param("true")
  public boolean prefetch;

  private PointerScope scope;
  private Iterator<Batch> batches;

  @Setup
  public void setUp() {
    torch.set_num_threads(1);
    scope = new PointerScope();
    Tensor raw = torch.randn(512, 512);
    Iterator<Batch> source =
        java.util.stream.Stream.generate(() -> new Batch(raw.mm(raw), torch.ones(1))).iterator();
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
}
