package ampparity.bridge;

import com.sun.jna.Function;
import com.sun.jna.NativeLibrary;
import com.sun.jna.Platform;
import com.sun.jna.Structure;
import java.lang.management.GarbageCollectorMXBean;
import java.lang.management.ManagementFactory;
import java.lang.ref.PhantomReference;
import java.lang.ref.Reference;
import java.lang.ref.ReferenceQueue;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Counts what a port keeps alive.
 *
 * <p>A pointer that only the garbage collector frees is a leak too, since the collector does not
 * see native memory. So what a collection frees stays in the count.
 */
final class Meter implements AutoCloseable {
  private static final List<GarbageCollectorMXBean> COLLECTORS =
      ManagementFactory.getGarbageCollectorMXBeans();
  private static final Function MALLINFO = findMallinfo();

  private final Tensor marker = Tensors.of(new double[] {0}, ScalarType.Float).retainReference();
  private long collections = -1;
  private long pointers;
  private long leftToScope;

  /** This is glibc's {@code struct mallinfo2}. */
  @Structure.FieldOrder("fields")
  public static final class Mallinfo extends Structure implements Structure.ByValue {
    public long[] fields = new long[10];
  }

  /** Runs something that should free all that it makes. */
  void around(Runnable calls) {
    if (collections != countCollections()) {
      awaitTheCollector();
    }
    long before = Pointer.totalCount();
    long leftBefore = leftToScope;
    calls.run();
    if (collections == countCollections()) {
      pointers += Pointer.totalCount() - before;
    } else {
      leftToScope = leftBefore;
    }
  }

  /** Makes a call on the port. What it returns is the caller's, and anything else is left over. */
  <T> T onThePort(Callable<T> call) throws Exception {
    long before = Pointer.totalCount();
    T result = call.call();
    leftToScope += Math.max(0, Pointer.totalCount() - before - (result instanceof Tensor ? 1 : 0));
    return result;
  }

  /** Ties the loss to a view of the marker, so that the marker's storage counts the live graphs. */
  Tensor marked(Tensor loss) {
    return loss.add(marker.detach().set_requires_grad(true).sum().mul(new Scalar(0)));
  }

  Map<String, Long> counts() {
    Map<String, Long> counts = new LinkedHashMap<>();
    counts.put("pointers", pointers);
    counts.put("autograd graphs", marker.storage().use_count());
    if (MALLINFO != null) {
      long[] fields = ((Mallinfo) MALLINFO.invoke(Mallinfo.class, new Object[0])).fields;
      counts.put("bytes", fields[4] + fields[7]); // mapped, and in use
    }
    counts.put("left to the scope", leftToScope);
    return counts;
  }

  @Override
  public void close() {
    marker.close();
  }

  /**
   * Collects twice, since a collection's references are all queued only before the next one's are.
   */
  private void awaitTheCollector() {
    for (int i = 0; i < 2; i++) {
      ReferenceQueue<Object> queue = new ReferenceQueue<>();
      Reference<Object> last = new PhantomReference<>(new Object(), queue);
      System.gc();
      try {
        queue.remove(1000);
      } catch (InterruptedException e) {
        Thread.currentThread().interrupt();
      } finally {
        Reference.reachabilityFence(last);
      }
    }
    Pointer.deallocateReferences();
    collections = countCollections();
  }

  private static long countCollections() {
    return COLLECTORS.stream().mapToLong(GarbageCollectorMXBean::getCollectionCount).sum();
  }

  /** It sees what only C++ holds, such as the tensors in a TensorVector. */
  private static Function findMallinfo() {
    try {
      return NativeLibrary.getInstance(Platform.C_LIBRARY_NAME).getFunction("mallinfo2");
    } catch (UnsatisfiedLinkError notGlibc) {
      return null;
    }
  }
}
