package ampparity.amp;

import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandleProxies;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Predicate;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is an open autocast region: {@code torch.autocast} for try-with-resources.
 *
 * <p>The state is libtorch's own, and belongs to the operating system's thread. So a region is
 * opened on a platform thread and closed on the same one, innermost first. Anything else throws
 * {@link IllegalStateException} and changes nothing.
 *
 * <p>As in torch, a region that cannot run (CUDA without a GPU, or elsewhere a dtype other than
 * Half and BFloat16) logs a warning and runs disabled.
 */
public final class Autocast implements AutoCloseable {
  private static final ThreadLocal<Autocast> INNERMOST = new ThreadLocal<>();
  private static final ThreadLocal<Map<Byte, Long>> OPENED = ThreadLocal.withInitial(HashMap::new);
  private static final Predicate<Thread> IS_VIRTUAL = virtualThreadTest();
  private static final Set<String> WARNED = ConcurrentHashMap.newKeySet();

  private final Thread owner = Thread.currentThread();
  private final Autocast outer = INNERMOST.get();
  private final DeviceType device;
  private final boolean wasEnabled;
  private final ScalarType previousDtype;
  private final boolean cacheWasEnabled;
  private volatile boolean closed;

  private Autocast(DeviceType device) {
    this.device = device;
    wasEnabled = torch.is_autocast_enabled(device);
    previousDtype = torch.get_autocast_dtype(device);
    cacheWasEnabled = torch.is_autocast_cache_enabled();
  }

  /** Opens a region in the current dtype: at first BFloat16 on the CPU, and Half on CUDA. */
  public static Autocast enable(DeviceType device) {
    return open(device, null, true, null);
  }

  /** Opens a region in which eligible operators run in {@code dtype}. */
  public static Autocast enable(DeviceType device, ScalarType dtype) {
    return open(device, dtype, true, null);
  }

  /** Opens a region in which autocast is off, whatever is open around it. */
  public static Autocast disable(DeviceType device) {
    return open(device, null, false, null);
  }

  /**
   * Opens a region with all of torch's arguments.
   *
   * @param device the kind of device whose operators are affected
   * @param dtype the low precision, or null to keep the current one
   * @param enabled whether operators are cast
   * @param cacheEnabled whether casts of weights are reused until the outermost region closes, or
   *     null to keep the current setting
   */
  public static Autocast open(
      DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
    Objects.requireNonNull(device, "device");
    if (IS_VIRTUAL.test(Thread.currentThread())) {
      throw new IllegalStateException(
          "A region on a virtual thread would leak to others. Open it on a platform thread.");
    }
    if (!torch.is_autocast_available(device)) {
      throw new IllegalArgumentException(
          "libtorch has no autocast for " + device + ". Use a device such as CPU or CUDA.");
    }
    Autocast region = new Autocast(device);
    ScalarType target = dtype == null ? region.previousDtype : dtype;
    boolean casts = enabled && canRun(device, target);
    region.setFlags(casts, target, cacheEnabled == null ? region.cacheWasEnabled : cacheEnabled);
    torch.increment_nesting();
    INNERMOST.set(region);
    if (casts) {
      OPENED.get().merge(target.value, 1L, Long::sum);
    }
    return region;
  }

  /** Returns how many regions that really cast to {@code dtype} this thread has opened so far. */
  public static long regionsOpened(ScalarType dtype) {
    return OPENED.get().getOrDefault(dtype.value, 0L);
  }

  /** Puts back what the region found. Closing it again does nothing. */
  @Override
  public void close() {
    if (closed) {
      return;
    }
    if (Thread.currentThread() != owner) {
      throw new IllegalStateException(
          "Close this region on the thread that opened it, \"" + owner.getName() + "\".");
    }
    if (INNERMOST.get() != this) {
      throw new IllegalStateException(
          "A region inside this one is still open. Close that first: use try-with-resources.");
    }
    closed = true;
    INNERMOST.set(outer);
    if (torch.decrement_nesting() == 0) {
      torch.clear_cache();
    }
    setFlags(wasEnabled, previousDtype, cacheWasEnabled);
  }

  private void setFlags(boolean enabled, ScalarType dtype, boolean cacheEnabled) {
    torch.set_autocast_enabled(device, enabled);
    torch.set_autocast_dtype(device, dtype);
    torch.set_autocast_cache_enabled(cacheEnabled);
  }

  // Enums from native code are fresh objects, so they are compared by value.
  private static boolean canRun(DeviceType device, ScalarType dtype) {
    if (device.value == DeviceType.CUDA.value) {
      return torch.cuda_is_available() || declined("CUDA is not available");
    }
    return dtype.value == ScalarType.Half.value
        || dtype.value == ScalarType.BFloat16.value
        || declined(device + " takes Half or BFloat16, not " + dtype);
  }

  private static boolean declined(String cause) {
    if (WARNED.add(cause)) {
      System.getLogger(Autocast.class.getName())
          .log(System.Logger.Level.WARNING, "Autocast runs disabled: " + cause + ".");
    }
    return false;
  }

  @SuppressWarnings("unchecked") // the proxy is of the raw interface
  private static Predicate<Thread> virtualThreadTest() {
    try {
      MethodHandle isVirtual =
          MethodHandles.publicLookup()
              .findVirtual(Thread.class, "isVirtual", MethodType.methodType(boolean.class));
      return MethodHandleProxies.asInterfaceInstance(Predicate.class, isVirtual);
    } catch (NoSuchMethodException | IllegalAccessException beforeJdk19) {
      return thread -> false;
    }
  }
}
