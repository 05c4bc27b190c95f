package ampparity.bridge;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonDeserializer;
import com.google.gson.JsonPrimitive;
import com.google.gson.JsonSerializer;
import java.util.Locale;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Reads and writes names, floats, dtypes and devices as the protocol has them. */
final class Json {
  private static final JsonSerializer<Double> WRITES_FLOATS =
      (value, type, context) ->
          Double.isFinite(value)
              ? new JsonPrimitive(value)
              : new JsonPrimitive(value.isNaN() ? "nan" : value > 0 ? "inf" : "-inf");
  private static final JsonDeserializer<Double> READS_FLOATS =
      (json, type, context) ->
          Double.valueOf(json.getAsString().replace("inf", "Infinity").replace("nan", "NaN"));

  static final Gson GSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .registerTypeAdapter(Double.class, WRITES_FLOATS)
          .registerTypeAdapter(double.class, WRITES_FLOATS)
          .registerTypeAdapter(double.class, READS_FLOATS)
          .registerTypeAdapter(
              ScalarType.class,
              (JsonSerializer<ScalarType>)
                  (dtype, type, context) -> new JsonPrimitive(Dtypes.nameOf(dtype)))
          .registerTypeAdapter(
              ScalarType.class,
              (JsonDeserializer<ScalarType>)
                  (json, type, context) -> Dtypes.named(json.getAsString()))
          .registerTypeAdapter(
              DeviceType.class,
              (JsonDeserializer<DeviceType>)
                  (json, type, context) ->
                      DeviceType.valueOf(json.getAsString().toUpperCase(Locale.ROOT)))
          .create();

  private Json() {}
}
