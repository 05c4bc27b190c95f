package ampparity.amp;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.bytedeco.pytorch.global.torch.DeviceType.CPU;

import java.util.concurrent.CompletableFuture;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** The rules that only Java has. The test bed holds the rest to torch. */
class AutocastTest {
  private static int depth() {
    torch.increment_nesting();
    return torch.decrement_nesting();
  }

  @AfterEach
  void nothingIsLeftOpen() {
    assertThat(depth()).isZero();
    assertThat(torch.is_autocast_enabled(CPU)).isFalse();
  }

  @Test
  void anExceptionLeavesTheRegion() {
    assertThatThrownBy(
            () -> {
              try (Autocast region = Autocast.enable(CPU)) {
                throw new ArithmeticException("inside at depth " + depth());
              }
            })
        .hasMessage("inside at depth 1");
  }

  @Test
  void onlyRegionsThatCastAreCounted() {
    long before = Autocast.regionsOpened(torch.ScalarType.BFloat16);
    Autocast.enable(CPU).close();
    Autocast.enable(CPU).close();
    Autocast.disable(CPU).close();
    Autocast.enable(CPU, torch.ScalarType.Half).close();
    assertThat(Autocast.regionsOpened(torch.ScalarType.BFloat16)).isEqualTo(before + 2);
  }

  @Test
  void closingOutOfOrderThrowsAndChangesNothing() {
    try (Autocast outer = Autocast.enable(CPU);
        Autocast inner = Autocast.disable(CPU)) {
      assertThatIllegalStateException().isThrownBy(outer::close).withMessageContaining("first");
      assertThat(depth()).isEqualTo(2);
      assertThat(torch.is_autocast_enabled(CPU)).isFalse();
    }
  }

  @Test
  void closingOnAnotherThreadThrowsAndChangesNothing() {
    try (Autocast region = Autocast.enable(CPU)) {
      assertThatThrownBy(() -> CompletableFuture.runAsync(region::close).join())
          .hasCauseInstanceOf(IllegalStateException.class)
          .hasMessageContaining("thread that opened it");
      assertThat(torch.is_autocast_enabled(CPU)).isTrue();
    }
  }

  @Test
  void closingTwiceIsHarmless() {
    Autocast first = Autocast.enable(CPU);
    first.close();
    try (Autocast second = Autocast.enable(CPU)) {
      first.close();
      assertThat(depth()).isOne();
      assertThat(torch.is_autocast_enabled(CPU)).isTrue();
    }
  }

  @Test
  void enumsFromNativeCodeAreUnderstood() {
    ScalarType fresh = torch.ones(1).to(ScalarType.Half).scalar_type();
    try (Autocast region = Autocast.enable(torch.ones(1).device().type(), fresh)) {
      assertThat(torch.is_autocast_enabled(CPU)).isTrue();
    }
  }

  @Test
  void otherDevicesGoByTheDtypeAsTheCpuDoes() {
    try (Autocast region = Autocast.enable(DeviceType.XPU, ScalarType.Half)) {
      assertThat(torch.is_autocast_enabled(DeviceType.XPU)).isTrue();
    }
  }

  @Test
  void aDeviceWithoutAutocastIsRefused() {
    assertThatIllegalArgumentException().isThrownBy(() -> Autocast.enable(DeviceType.Meta));
  }

  /** JDK 17 has no virtual threads, so there the test only shows that none is suspected. */
  @Test
  void onlyAVirtualThreadIsRefused() throws Exception {
    boolean virtual = Runtime.version().feature() >= 21;
    CompletableFuture<Void> result = new CompletableFuture<>();
    Runnable open = () -> result.completeAsync(AutocastTest::openAndClose, Runnable::run);
    if (virtual) {
      Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, open);
    } else {
      new Thread(open).start();
    }
    String message = result.handle((done, error) -> String.valueOf(error)).get();
    assertThat(message.contains("platform thread")).as(message).isEqualTo(virtual);
  }

  private static Void openAndClose() {
    Autocast.enable(CPU).close();
    return null;
  }
}
